// The chosen pool: what holds it back, its figures and its keys.

import { json, query } from "./api.js";
import { $, el, note, show } from "./dom.js";
import { about, count, many, tally, time } from "./format.js";
import { poll } from "./poll.js";
import { isForcedDown, setbacksOf } from "./tiles.js";
import { only } from "./view.js";

/** @import { Count, Hold, Key, Machine, Pool } from "./types.js" */

/** @param {Pool | undefined} pool */
const hasTasks = (pool) => pool?.handler !== "gate";

/** The tasks behind a pool's setbacks, but for those that have been run again. */
const LOST = { state: "failed,expired,dropped", since: "5m" };
/** How many of them the chosen pool has, if that is known. @type {Count | undefined} */
let lost;

/** @param {Pool} pool */
export const hasLostTasks = (pool) => hasTasks(pool) && pool.setbacks.failed + pool.setbacks.expired + pool.setbacks.dropped > 0;

/** @type {(pool: string, draw: () => void, ended: AbortSignal) => void} */
export function watchLostTasks(pool, draw, ended) {
  const path = `tasks?${query({ pool, ...LOST, count: "true", limit: "1", max_stderr: "0" })}`;
  ended.addEventListener("abort", () => (lost = undefined));
  // Without an answer the count is left out, so this part needs no warning on the page.
  void poll(ended, el("p", ""), (signal) => json(path, { signal }).catch(() => undefined), (page) => {
    lost = page?.count;
    draw();
  });
}

/** @param {Pool} pool */
function setbackNote(pool) {
  const setbacks = setbacksOf(pool).join(", ");
  const say = (/** @type {string} */ more, /** @type {Node | undefined} */ link = undefined) => note("orange", "In the last 5 minutes", `${setbacks}. ${more}`, link);
  if (!hasLostTasks(pool)) return setbacks && say("");
  if (lost?.exact && !lost.total) return say("None is left to retry.");
  return say(lost?.exact ? `${count(lost.total)} left to retry.` : "", el("a", { href: only(LOST) }, "Show"));
}

/** @param {Hold} hold */
const left = ({ remaining_seconds }) => (remaining_seconds ? ` for ${time(remaining_seconds)} more` : "");

/** Why the limit in force is what it is, unless a hold says so. @param {Pool} pool */
function limitNote(pool) {
  const { limit, workers, limited_by, adaptive, hold } = pool;
  if (hold) return undefined;
  const title = `Limit ${count(limit)} of ${count(workers)}`;
  if (limited_by && limited_by.owner !== "adaptive") {
    const { owner, reason } = limited_by;
    return note(isForcedDown(pool) ? "orange" : "blue", title, `set by the ${owner}${reason ? `: ${reason}` : ""}`);
  }
  const moved = adaptive?.moved_seconds_ago ? ` (${time(adaptive.moved_seconds_ago)} ago)` : "";
  return adaptive && note("blue", title, `adaptive: ${adaptive.reason}${moved}`);
}

/** @param {Pool} pool */
function notes(pool) {
  const { name, hold, callbacks, shared } = pool;
  const fate = pool.paused
    ? "It left the file while paused, so its backlog waits. Put it back to run that, or cancel its unfinished tasks below."
    : "It has left the file, and is finishing its backlog.";
  const undelivered = tally({ waiting: callbacks.undelivered, "given up": callbacks.given_up }).join(", ");
  return [
    hold && note("red", `Held${left(hold)}`, hold.reason),
    (shared?.error || shared?.connected === false) && note("red", "NATS", shared.error ?? "It cannot be reached."),
    ...(shared?.differences ?? []).map((text) => note("orange", "The machines differ", text)),
    pool.removed && note("orange", "Removed", fate),
    limitNote(pool),
    setbackNote(pool),
    ...Object.entries(callbacks.failing).map(([callback, why]) => note("orange", `Callback ${callback} is failing`, why)),
    undelivered && note("blue", "Callbacks", undelivered + (callbacks.given_up ? `; see \`hotpool undelivered ${name}\`` : "")),
    pool.gate && note("grey", `Gate on ${pool.gate}`, "Its requests count in the figures, but are not stored or listed."),
    ...pool.advice.map((text) => note("blue", "Advice", text)),
    ...pool.old_generations.map(({ generation, running, oldest_seconds }) => {
      return note("violet", "Draining", `generation ${generation}: ${count(running)} running, the oldest for ${time(oldest_seconds)}`);
    }),
  ];
}

/** @param {Pool} pool */
function figures({ recent, totals, ...pool }) {
  const { succeeded, failed, expired, dropped, cancelled } = totals;
  const aside = tally({ "delayed or backing off": pool.scheduled, "on callers' time": pool.caller_running });
  return [
    ["Running", `${count(pool.running)} / ${count(pool.limit)}`, aside.join(", ")],
    ["Queued", `${count(pool.queued - pool.queued_at_gate)} / ${count(pool.queue)}`,
      `${count(pool.blocked)} waiting for room${pool.queued_at_gate ? `, ${count(pool.queued_at_gate)} in the gate's own queue` : ""}`],
    ["Ended", `${about(recent.ended_per_second)}/s`, tally({ ok: succeeded, failed, expired, dropped, cancelled }).join(", ")],
    ["Refused", `${about(recent.rejected_per_second)}/s`, `${count(totals.rejected)} in all`],
    ["Wait p50", time(recent.wait?.p50_seconds), `p99 ${time(recent.wait?.p99_seconds)}`],
    ["Run p50", time(recent.run?.p50_seconds), `p99 ${time(recent.run?.p99_seconds)}`],
  ].map(([name, value, more]) => el("div", "", el("dt", "quiet", name), el("dd", "", value), el("dd", "quiet", more)));
}

/** @param {Key} key */
function keyRow({ key, running, queued, scheduled, blocked, waits_for, hold }) {
  const load = tally({ running, queued, scheduled, "waiting for room": blocked }).join(", ");
  const why = hold ? `held${left(hold)}: ${hold.reason}` : waits_for && `waits for ${waits_for}`;
  const name = el("a", { class: "line", href: only({ key, state: "unfinished" }) }, key);
  return el("li", { "data-key": key }, name, el("span", "quiet", load), why && el("span", hold ? "red" : "quiet", why));
}

/** @param {Machine} machine */
function machineRow({ name, running, share, workers, silent_seconds, ...machine }) {
  const load = `${count(running)} / ${count(share ?? workers)} running${machine.this ? ", this one" : ""}`;
  const silence = silent_seconds !== null && el("span", "red", `silent for ${time(silent_seconds)}`);
  return el("li", { "data-key": name }, el("b", "line", name), el("span", "quiet", load), silence || (machine.held && el("span", "red", "held")));
}

/** @type {(name: string, pool: Pool | undefined) => void} */
export function showPool(name, pool) {
  const everywhere = pool?.shared ? ` · ${count(pool.shared.backlog)} unfinished on all machines` : "";
  show($("name"), [name]);
  show($("kind"), [pool && `${pool.handler} · generation ${pool.generation}${everywhere}`]);
  show($("notes"), pool ? notes(pool) : [note("orange", "No such pool", "The file does not name it, or this token may not see it.")]);
  show($("figures"), pool ? figures(pool) : []);
  $("history").hidden = !pool;
  $("list").hidden = !hasTasks(pool);

  const keys = new Map([...(pool?.held_keys ?? []), ...(pool?.keys ?? [])].map((key) => [key.key, key]));
  $("keys-card").hidden = !keys.size;
  show($("key-count"), [`${many(pool?.key_count ?? 0, "key")} with tasks, ${count(pool?.held_key_count ?? 0)} held`]);
  show($("keys"), Array.from(keys.values(), keyRow));

  const { machines = [], total_workers, total_rate } = pool?.shared ?? {};
  const totals = [total_workers != null && many(total_workers, "worker"), total_rate && `${about(total_rate)}/s`];
  $("machines-card").hidden = !machines.length;
  show($("machine-totals"), [totals.some(Boolean) && `${totals.filter(Boolean).join(" and ")} in all`]);
  show($("machines"), machines.map(machineRow));
}
