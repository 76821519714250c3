// Cancels and retries, of one task or of all that the view matches, and what is said of them.

import { json, pathOf, query, Refusal } from "./api.js";
import { $, el, note, show } from "./dom.js";
import { cause, clock, count, many, tally } from "./format.js";
import { refresh } from "./poll.js";
import { mayOperate } from "./session.js";
import { isSettled } from "./steady.js";
import { describe, filterOf, UNFINISHED, UNSUCCESSFUL } from "./view.js";

/** @import { Count, Task } from "./types.js" */
/** @import { View } from "./view.js" */

/** How long a success and a failure stay on the page, in milliseconds. */
const SHOWN = { green: 8000, red: 30_000 };

/** The tasks for which a request is under way. @type {Set<string>} */
const busy = new Set();
/** Stops the bulk action that is under way. @type {AbortController | undefined} */
let bulk;

/**
 * Says that an action is under way, then how it went, and later takes that back.
 * @param {string} title
 * @param {(report: (text: string, more?: Node) => void) => Promise<["green" | "red", string]>} action
 */
async function tell(title, action) {
  const place = el("div", "", note("blue", title, "…"));
  $("said").append(place);
  if ($("said").children.length > 3) $("said").querySelector(":scope > .over")?.remove();
  const report = (/** @type {string} */ text, /** @type {Node=} */ more) => show(place, [note("blue", title, text, more)]);
  const [colour, text] = await action(report).catch((error) => /** @type {const} */ (["red", explain(error)]));
  show(place, [note(colour, title, `${text} (${clock(Date.now())})`)]);
  place.className = "over";
  setTimeout(() => place.remove(), SHOWN[colour]);
  refresh();
}

/** @param {unknown} error */
const explain = (error) => (error instanceof Refusal ? `Refused: ${error.message}` : `${cause(error)}, so it may or may not be done`);

/** The button for what can be done with a task, if anything. @param {Task} task */
export function taskButton({ id, state, ended_at }) {
  if (!mayOperate() || state === "succeeded") return undefined;
  const action = ended_at ? "Retry" : "Cancel";
  return el("button", { type: "button", "data-action": action, value: id, "aria-label": `${action} ${id}` }, action);
}

/** @type {(id: string, action: string) => Promise<["green" | "red", string]>} */
async function actOn(id, action) {
  const [path, method] = action === "Retry" ? ["/retry", "POST"] : ["?wait=1s", "DELETE"];
  const { state, ended_at } = /** @type {Task} */ (await json(pathOf("tasks", id) + path, { method }));
  if (action === "Retry" || state === "cancelled") return ["green", `It is ${state}`];
  return ended_at ? ["red", `Too late: it had ${state}`] : ["green", "It is being stopped"];
}

document.addEventListener("click", async ({ target, detail }) => {
  if (!(target instanceof HTMLButtonElement)) return;
  const [id, action] = [target.value, target.dataset.action];
  if (!action || detail > 1 || busy.has(id) || target.closest(".gone")) return;
  if (!isSettled(target)) return tell("Nothing was done", async () => ["red", "The button changed just as you clicked"]);
  busy.add(id);
  await tell(`${action} ${id}`, () => actOn(id, action));
  busy.delete(id);
});

/** @type {(path: string, filter: Record<string, string>) => Promise<["green", string]>} */
async function cancelAll(path, filter) {
  const { cancelled, stopping } = await json(`${path}/cancel?${query({ ...filter, wait: "2s" })}`, { method: "POST" });
  return ["green", [`${count(cancelled)} cancelled`, ...tally({ "still stopping": stopping })].join(", ")];
}

/**
 * Retries a second's worth at a time, for as long as the pool needs to find room.
 * @type {(path: string, filter: Record<string, string>, stop: AbortController,
 *   report: (text: string, more?: Node) => void) => Promise<["green" | "red", string]>}
 */
async function retryAll(path, filter, stop, report) {
  let [retried, skipped, after, text] = [0, 0, "", ""];
  do {
    let step;
    try {
      step = await json(`${path}/retry?${query({ ...filter, wait: "1s", after })}`, { method: "POST" });
    } catch (error) {
      return ["red", text ? `${text}. Then: ${explain(error)}` : explain(error)];
    }
    [retried, skipped, after] = [retried + step.retried, skipped + (step.skipped ?? 0), step.next];
    text = [`${count(retried)} retried`, ...tally({ skipped, left: step.remaining })].join(", ");
    const button = el("button", { type: "button" }, "Stop");
    button.onclick = () => stop.abort();
    report(`${text}; keep this page open`, button);
  } while (after && !stop.signal.aborted && mayOperate());
  return after ? ["red", `Stopped with ${text}`] : ["green", text];
}

/** Offers to cancel and to retry all that a view matches. @type {(view: View, found?: Count) => void} */
export function offerBulk(view, found) {
  for (const [action, group] of Object.entries({ Cancel: UNFINISHED, Retry: UNSUCCESSFUL })) {
    const button = $(`${action.toLowerCase()}-all`);
    const counts = Object.entries(found?.states ?? {}).filter(([state, tasks]) => tasks && group.includes(state));
    const total = counts.reduce((sum, [, tasks]) => sum + tasks, 0);
    button.hidden = !total || !mayOperate();
    button.ariaDisabled = `${action === "Retry" && bulk !== undefined}`;
    show(button, [`${action} all (${count(total)}${found?.exact ? "" : "+"})`]);
    button.onclick = async () => {
      if (action === "Retry" && bulk) return;
      const tasks = `${found?.exact ? "" : "at least "}${many(total, "task")} ${describe(view)}`;
      if (!confirm(`${action} ${tasks} (${tally(Object.fromEntries(counts)).join(", ")})?`)) return;
      const [title, path, filter] = [`${action} all ${describe(view)}`, pathOf("pools", view.pool), filterOf(view)];
      filter.state ||= group.join();
      if (action === "Cancel") return tell(title, () => cancelAll(path, filter));
      const stop = (bulk = new AbortController());
      await tell(title, (report) => retryAll(path, filter, stop, report));
      bulk = undefined;
    };
  }
}
