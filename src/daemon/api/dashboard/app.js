// Joins the session and the view to the parts of the page.
//
// Each part lasts for as long as what it shows stays the same. When that changes, the part is
// emptied and its requests are ended at once, so an old answer is never shown under a new name.

import { json } from "./api.js";
import { showDaemon } from "./daemon.js";
import { $, show } from "./dom.js";
import { watchHistory } from "./history.js";
import { poll } from "./poll.js";
import { hasLostTasks, showPool, watchLostTasks } from "./pool.js";
import { followLink, isSignedIn, mayOperate, session } from "./session.js";
import { watchTask } from "./task.js";
import { watchTasks } from "./tasks.js";
import { showTiles, troubleFirst } from "./tiles.js";
import { go, view } from "./view.js";

/** @type {import("./types.js").Status | undefined} */
let status;
/** @type {Map<string, { subject: string, life: AbortController }>} */
const parts = new Map();

/**
 * Starts a part anew if its subject has changed. With an empty subject, it only ends it.
 * @type {(name: string, subject: string, start: (ended: AbortSignal) => void) => void}
 */
function keep(name, subject, start) {
  if (parts.get(name)?.subject === subject) return;
  parts.get(name)?.life.abort();
  const life = new AbortController();
  parts.set(name, { subject, life });
  if (subject) start(life.signal);
}

/** @param {AbortSignal} ended */
function watchStatus(ended) {
  ended.addEventListener("abort", () => {
    status = undefined;
    for (const id of ["stale", "about", "alerts", "said"]) show($(id), []);
  });
  void poll(ended, $("stale"), (signal) => json("status", { signal }), (answer) => {
    status = answer;
    showDaemon(answer);
    render();
  });
}

function render() {
  keep("status", isSignedIn() ? "all" : "", watchStatus);
  const [now, pools] = [view(), Object.values(status?.pools ?? {})];
  if (!now.pool && pools.length) return go({ pool: troubleFirst(pools)[0].name }, "replaceState");

  $("sign-in").hidden = isSignedIn();
  $("sign-out").hidden = !isSignedIn();
  $("read-only").hidden = !isSignedIn() || mayOperate();
  $("loading").hidden = !isSignedIn() || status !== undefined;
  $("board").hidden = !status;
  const pool = pools.find(({ name }) => name === now.pool);
  showTiles(pools, now.pool);
  keep("lost", pool && hasLostTasks(pool) ? pool.name : "", (ended) => watchLostTasks(now.pool, render, ended));
  showPool(now.pool, pool);
  keep("history", pool ? `${pool.name} ${status?.started_at}` : "", (ended) => {
    const tile = $("pools").querySelector("label:has(:checked)");
    if (tile instanceof HTMLElement && !$("pools").matches(":hover")) $("pools").scrollTop = tile.offsetTop - 2;
    watchHistory(now.pool, () => status?.config.reloads ?? [], ended);
  });
  keep("tasks", status && now.pool ? JSON.stringify({ ...now, task: "" }) : "", (ended) => watchTasks(now, ended));
  keep("task", status ? now.task : "", (ended) => watchTask(now.task, ended));
}

function arrive() {
  followLink();
  render();
}

session.addEventListener("change", render);
addEventListener("hashchange", arrive);
arrive();
