// Cancels and retries, of one task or of all that the view matches, and what is said of them.

import { json, pathOf, query, Refusal } from "./api.js";
import { $, el, note, show } from "./dom.js";
import { cause, clock, count, many, tally } from "./format.js";
import { refresh } from "./poll.js";
import { mayOperate } from "./session.js";
import { isSettled } from "./steady.js";
import { describe, filterOf, UNFINISHED, UNSUCCESSFUL } from "./view.js";

/** @import { Page, Pool, Task } from "./types.js" */
/** @import { View } from "./view.js" */

/** How long a success and a failure stay on the page, in milliseconds. */
const SHOWN = { green: 8000, red: 30_000 };

/** The tasks for which a request is under way. @type {Set<string>} */
const busy = new Set();
/** @typedef {{ title: string, text: string, isStopped: boolean, over?: Promise<void> }} Retry */
/** The bulk retries that are under way, by pool. @type {Map<string, Retry>} */
const retries = new Map();
let isLeaving = false;
/** What the last click was on. @type {EventTarget | null} */
let clicked = null;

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

/** @param {string} why */
const decline = (why) => tell("Nothing was done", async () => ["red", why]);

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
  const isSame = target === clicked;
  clicked = target;
  if (!(target instanceof HTMLButtonElement)) return;
  const [id, action] = [target.value, target.dataset.action];
  if (!action || (detail > 1 && isSame) || busy.has(id) || target.closest(".gone")) return;
  // The first half of a double click may have uncovered this button.
  if (detail > 1 || !isSettled(target)) return decline("The button changed just as you clicked");
  busy.add(id);
  await tell(`${action} ${id}`, () => actOn(id, action));
  busy.delete(id);
});

/** @type {(path: string, filter: Record<string, string>) => Promise<["green", string]>} */
async function cancelAll(path, filter) {
  const { cancelled, stopping } = await json(`${path}/cancel?${query({ ...filter, wait: "2s" })}`, { method: "POST" });
  return ["green", [`${count(cancelled)} cancelled`, ...tally({ "still stopping": stopping })].join(", ")];
}

/** Why a pool has no room, if it will not find any by itself. @param {string} path */
async function obstacle(path) {
  const pool = /** @type {Pool | undefined} */ (await json(path).catch(() => undefined));
  if (pool?.paused) return "the pool is paused, so the rest wait until it is resumed";
  return pool?.hold ? "the pool is held, so the rest wait until that ends" : "the rest wait for room";
}

/** Notes the retries that are under way, for the page that follows a reload. */
function remember() {
  sessionStorage.setItem("retries", JSON.stringify(Array.from(retries.values(), ({ title, text }) => [title, text])));
}

/**
 * Retries a second's worth at a time, for as long as the pool needs to find room.
 * @type {(path: string, filter: Record<string, string>, retry: Retry,
 *   report: (text: string, more?: Node) => void) => Promise<["green" | "red", string]>}
 */
async function retryAll(path, filter, retry, report) {
  let [retried, skipped, after] = [0, 0, ""];
  do {
    let step;
    try {
      step = await json(`${path}/retry?${query({ ...filter, wait: "1s", after })}`, { method: "POST" });
    } catch (error) {
      return ["red", retry.text ? `${retry.text}. Then: ${explain(error)}` : explain(error)];
    }
    [retried, skipped, after] = [retried + step.retried, skipped + (step.skipped ?? 0), step.next];
    retry.text = [`${count(retried)} retried`, ...tally({ skipped, left: step.remaining })].join(", ");
    if (!after) return ["green", retry.text];
    remember();
    const button = el("button", { type: "button" }, "Stop");
    button.onclick = () => (retry.isStopped = true);
    report(`${retry.text}; ${await obstacle(path)}. Keep this page open`, button);
  } while (!retry.isStopped && mayOperate());
  return ["red", `Stopped with ${retry.text}`];
}

/** @type {(pool: string, title: string, filter: Record<string, string>) => Promise<void>} */
async function startRetry(pool, title, filter) {
  /** @type {Retry} */
  const retry = { title, text: "", isStopped: false };
  retries.set(pool, retry);
  remember();
  await (retry.over = tell(title, (report) => retryAll(pathOf("pools", pool), filter, retry, report)));
  retries.delete(pool);
  // A browser may fail the last request as it leaves the page, and then the note must stay.
  if (isLeaving) setTimeout(remember, SHOWN.red);
  else remember();
}

/** Offers to cancel and to retry all that a view matched when it was counted. @type {(view: View, page?: Page) => void} */
export function offerBulk(view, page) {
  for (const [action, group] of Object.entries({ Cancel: UNFINISHED, Retry: UNSUCCESSFUL })) {
    const button = $(`${action.toLowerCase()}-all`);
    const counts = Object.entries(page?.count.states ?? {}).filter(([state, tasks]) => tasks && group.includes(state));
    const total = counts.reduce((sum, [, tasks]) => sum + tasks, 0);
    button.hidden = !total || !mayOperate();
    button.ariaDisabled = `${action === "Retry" && retries.has(view.pool)}`;
    show(button, [`${action} all (${count(total)}${page?.count.exact ? "" : "+"})`]);
    button.onclick = () => {
      if (!page) return;
      const retry = retries.get(view.pool);
      if (action === "Retry" && retry) return decline(`A retry is already under way in ${view.pool}`);
      const tasks = `${page.count.exact ? "" : "at least "}${many(total, "task")} ${describe(view)}`;
      const also = retry ? " This also stops the retry that is under way there." : "";
      if (!confirm(`${action} ${tasks} (${tally(Object.fromEntries(counts)).join(", ")})?${also}`)) return;
      const title = `${action} all ${describe(view)}`;
      const filter = { ...filterOf(view), since: page.counted_since ?? "", until: page.counted_at };
      filter.state = group.filter((state) => state in page.count.states).join();
      if (action === "Retry") return startRetry(view.pool, title, filter);
      return tell(title, async () => {
        // A retry would fill the room that the cancel makes.
        if (retry) retry.isStopped = true;
        await retry?.over;
        return cancelAll(pathOf("pools", view.pool), filter);
      });
    };
  }
}

addEventListener("beforeunload", () => (isLeaving = true));
for (const [title, text] of JSON.parse(sessionStorage.getItem("retries") ?? "[]")) {
  void tell(title, async () => ["red", `Abandoned when the page was left${text && `, with ${text}`}. Use Retry all for the rest`]);
}
sessionStorage.removeItem("retries");
