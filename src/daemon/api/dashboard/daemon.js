// What concerns the daemon as a whole: its alerts and its reloads.

import { $, el, note, show } from "./dom.js";
import { clock, many } from "./format.js";

/** @import { Reload, Status } from "./types.js" */

/** @param {Status} status */
function alerts({ config, journal_error, journal_loss, stopping, orphaned, ...status }) {
  const backlog = status.backlog_bytes / status.backlog_size;
  const dropped = status.log_lines_dropped;
  return [
    config.error && note("red", "File refused; the previous settings still apply", config.error),
    journal_error && note("red", "Journal failing; submits are refused", journal_error),
    journal_loss && note("red", "Unfinished tasks were lost", journal_loss),
    ...(status.hidden_backlogs ?? []).map((text) => note("red", "Hidden backlog", text)),
    stopping && note("orange", "Stopping", "Running tasks are finishing."),
    backlog > 0.5 && note("orange", "Backlog", `${Math.floor(100 * backlog)}% of backlog_size, at which submits are refused.`),
    dropped > 0 && note("orange", "Log", `${many(dropped, "line")} dropped, since stderr was not read fast enough.`),
    ...config.pending.map((text) => note("blue", "Reloading", text)),
    ...config.warnings.map((text) => note("orange", "File", text)),
    ...orphaned.map(({ pool, tasks }) => {
      const href = `#${new URLSearchParams({ pool, state: "unfinished" })}`;
      const text = `${pool} is not in the file, and keeps ${many(tasks, "task")} until it returns.`;
      return note("orange", "No such pool", text, el("a", { href }, "Show"));
    }),
  ];
}

/** @param {Reload} reload */
function reloadRow({ at, trigger, error, changes }) {
  const lines = error ? [note("red", "Refused", error)] : changes.map((change) => el("p", "", change.summary));
  return el("li", { "data-key": at }, el("p", "quiet", `${clock(at)} · ${trigger}`), ...lines);
}

/** @param {Status} status */
export function showDaemon(status) {
  show($("about"), [el("span", { title: status.config.path }, status.version)]);
  show($("alerts"), alerts(status));
  const reloads = status.config.reloads.map(reloadRow).reverse();
  show($("reloads"), reloads.length ? reloads : [el("li", "quiet", "None since the start.")]);
}
