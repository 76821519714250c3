// A tile for each pool, with those in trouble first.

import { $, el, show } from "./dom.js";
import { count, many, tally } from "./format.js";
import { holdUnderPointer, showRows } from "./steady.js";
import { go, NO_FILTER } from "./view.js";

/** @import { Pool } from "./types.js" */

/** Whether trouble has lowered the limit, which in some pools is lower by design. @param {Pool} pool */
export const isForcedDown = ({ limited_by }) => limited_by !== null && !["adaptive", "share"].includes(limited_by.owner);

/**
 * A word for how the pool is doing, and its colour. It is "ok" or "idle" only if nothing has gone
 * wrong for five minutes, and nothing waits.
 * @param {Pool} pool
 */
function health(pool) {
  const { setbacks, callbacks } = pool;
  /** @type {[unknown, string, string][]} */
  const verdicts = [
    [pool.hold, "held", "red"],
    [pool.shared?.connected === false, "offline", "red"],
    [pool.shared?.error, "NATS failing", "red"],
    [pool.recent.rejected_per_second, "refusing", "red"],
    [setbacks.expired, "expiring", "red"],
    [setbacks.dropped, "dropping", "red"],
    [pool.paused, pool.removed ? "removed, paused" : "paused", "orange"],
    [pool.blocked, "full", "orange"],
    [setbacks.failed, "failures", "orange"],
    [setbacks.retried, pool.scheduled ? "backing off" : "retries", "orange"],
    [setbacks.rejected, "refusals", "orange"],
    [Object.keys(callbacks.failing).length, "callback failing", "orange"],
    [isForcedDown(pool), "limited", "orange"],
    [pool.held_key_count, "keys held", "orange"],
    [pool.removed, "removed", "grey"],
    [pool.queued, "backlog", "blue"],
    [pool.scheduled && !pool.running, "scheduled", "blue"],
    [pool.running || pool.recent.ended_per_second, "ok", "green"],
  ];
  const [, word, colour] = verdicts.find(([applies]) => applies) ?? [true, "idle", "grey"];
  return { word, colour, trouble: ["orange", "red"].indexOf(colour) + 1 };
}

/** What has gone wrong in the last five minutes. @param {Pool} pool */
export function setbacksOf({ setbacks: { failed, expired, dropped, rejected, retried } }) {
  return tally({ failed, expired, dropped, refused: rejected, retried });
}

/** @param {Pool} pool */
function tile(pool) {
  const { name, running, limit, queued, scheduled, blocked } = pool;
  const { word, colour } = health(pool);
  const rest = [...setbacksOf(pool), ...tally({ blocked, scheduled })].join(", ");
  const load = [`${count(running)}/${count(limit)} running`, `${count(queued)} queued`];
  // Radio buttons are one stop for the Tab key, however many there are, and the arrows choose.
  return el(
    "label",
    { "data-key": name, title: name },
    el("input", { type: "radio", name: "pool", value: name }),
    el("span", "spread", el("b", "", name), el("span", `word ${colour}`, word)),
    el("progress", { class: colour, value: `${running}`, max: `${Math.max(1, limit)}`, "aria-hidden": "true" }),
    el("span", "spread quiet", ...load.map((text) => el("span", "line", text))),
    el("span", "line quiet", rest),
  );
}

/** @param {Pool[]} pools */
export const troubleFirst = (pools) => pools.toSorted((a, b) => health(b).trouble - health(a).trouble);

/** @type {(pools: Pool[], chosen: string) => void} */
export function showTiles(pools, chosen) {
  const troubled = pools.filter((pool) => health(pool).trouble).length;
  show($("summary"), [pools.length > 4 && `${many(pools.length, "pool")}, ${troubled || "none"} in trouble`]);
  showRows($("pools"), troubleFirst(pools).map(tile));
  for (const input of $("pools").querySelectorAll("input")) input.checked = input.value === chosen;
}

holdUnderPointer($("pools"));
$("pools").onchange = ({ target }) => go({ ...NO_FILTER, pool: /** @type {HTMLInputElement} */ (target).value });
