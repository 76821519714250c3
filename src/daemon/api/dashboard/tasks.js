// The list of tasks, with its search and its pages.

import { offerBulk, taskButton } from "./actions.js";
import { json, query } from "./api.js";
import { $, el, show } from "./dom.js";
import { clock, many, plain, progress, tally } from "./format.js";
import { poll } from "./poll.js";
import { holdUnderPointer, showRows } from "./steady.js";
import { describe, filterOf, go, link, narrowed, stateOf, UNSUCCESSFUL } from "./view.js";

/** @import { Page, Task } from "./types.js" */
/** @import { View } from "./view.js" */

const PAGE = 20;
/** The pool whose tasks were last listed. */
let lastPool = "";
const form = /** @type {HTMLFormElement} */ ($("search"));
const field = (/** @type {string} */ name) => /** @type {HTMLInputElement} */ (form.elements.namedItem(name));
const either = new Intl.ListFormat("en-GB", { type: "disjunction" });

/** States with commas between them, in words. @param {string} states */
const worded = (states) => either.format(states.split(","));

/** Sets a menu. The address may hold a value that it lacks. @type {(name: string, value: string, text: string) => void} */
function choose(name, value, text) {
  const menu = field(name);
  menu.querySelector(".extra")?.remove();
  menu.value = value;
  if (menu.value !== value) menu.append(el("option", { class: "extra", value }, text));
  menu.value = value;
}

/** @param {Task} task */
export function stateWord({ state }) {
  return el("span", UNSUCCESSFUL.includes(state) ? "red" : state === "succeeded" ? "green" : "blue", state);
}

/** @type {(name: "label" | "key", text: string, pool: string) => HTMLElement} */
const searchLink = (name, text, pool) => el("a", { class: "tag", href: narrowed({ pool, [name]: text }) }, text);

/** Every row has the same height, so that a change in one moves no other. @param {Task} task */
function row(task) {
  const { id, pool, state, input, error, stderr = "", due_at, ended_at, accepted_at } = task;
  const when = due_at ? `due ${clock(due_at)}` : clock(ended_at ?? accepted_at);
  const lastWords = error && plain(stderr).trim().split("\n").at(-1);
  // The row says the state already, with which an error may begin.
  const reason = plain(error ?? "").split("\n", 1)[0].replace(new RegExp(`^${state}\\b:? ?`), "");
  const why = progress(task) || [reason, lastWords].filter(Boolean).join(": ");
  const tags = (task.labels ?? []).map((label) => searchLink("label", label, pool));
  if (task.key) tags.push(el("span", "", " key: ", searchLink("key", task.key, pool)));
  const lines = [
    el("a", { class: "line input", title: input ?? "", href: link({ task: id }) }, input?.trim() || id),
    el("p", "line why", stateWord(task), why && ` ${why}`),
    el("p", "line quiet", `${when} `, el("span", "id", `· ${id} `), ...tags),
  ];
  return el("li", { "data-key": id }, el("div", "", ...lines), taskButton(task));
}

/** @type {(view: View, cursors: string[], signal: AbortSignal) => Promise<Page>} */
async function readPage(view, cursors, signal) {
  const asked = { pool: view.pool, ...filterOf(view), max_stderr: "500" };
  const ask = (/** @type {Record<string, string | undefined>} */ more) => json(`tasks?${query({ ...asked, ...more })}`, { signal });
  const page = /** @type {Page} */ (await ask({ limit: `${PAGE}`, after: cursors.at(-1), count: "true" }));
  // The daemon may end a page early.
  while (page.next && page.tasks.length < PAGE) {
    const more = await ask({ limit: `${PAGE - page.tasks.length}`, after: page.next });
    [page.tasks, page.next] = [[...page.tasks, ...more.tasks], more.next];
    page.partial ||= more.partial;
  }
  return page;
}

/** @type {(view: View, cursors: string[], page: Page) => string} */
function total(view, cursors, { count: { total, states, exact }, next, partial }) {
  if (partial) return "This list is not whole: shared pools cannot be searched while NATS is away.";
  const state = stateOf(view) === "any" ? "" : `${worded(stateOf(view))} `;
  if (!total && exact) return `No ${state}tasks ${describe(view)}.`;
  const kinds = tally(states).length > 1 ? `: ${tally(states).join(", ")}` : "";
  const page = cursors.length || next ? ` · page ${cursors.length + 1}` : "";
  return `${exact ? "" : "At least "}${many(total, `${state}task`)} ${describe(view)}${kinds}${page}`;
}

/** @type {(id: string, cursors: string[] | false) => void} */
function offerPage(id, cursors) {
  $(id).hidden = !cursors;
  $(id).onclick = () => {
    go({ pages: (cursors || []).join(" ") });
    $("list").focus({ preventScroll: true });
  };
}

/** @type {(view: View, ended: AbortSignal) => void} */
export function watchTasks(view, ended) {
  for (const name of /** @type {const} */ (["label", "key"])) field(name).value = view[name];
  choose("state", stateOf(view), worded(stateOf(view)));
  choose("since", view.since, `last ${view.since}`);
  const cursors = view.pages.split(" ").filter(Boolean);
  const offerPages = (/** @type {string | null} */ next) => {
    offerPage("newer", cursors.length > 0 && cursors.slice(0, -1));
    offerPage("older", next !== null && [...cursors, next]);
  };
  $("list").ariaBusy = "true";
  show($("tasks"), []);
  show($("total"), ["Loading…"]);
  offerBulk(view);
  offerPages(null);
  // Another page, or a link from elsewhere, has changed a list whose top may be off the screen.
  const { top } = $("list").getBoundingClientRect();
  if (view.pool === lastPool && (top < 0 || top > innerHeight / 2)) $("list").scrollIntoView();
  lastPool = view.pool;
  const ask = (/** @type {AbortSignal} */ signal) => readPage(view, cursors, signal).catch((error) => {
    // The warning says why nothing has loaded.
    if (!ended.aborted && $("list").ariaBusy) show($("total"), []);
    throw error;
  });
  void poll(ended, $("tasks-stale"), ask, (page) => {
    // The tasks of this page and all after it have left the list.
    if (cursors.length && !page.tasks.length) return go({ pages: "" }, "replaceState");
    $("list").ariaBusy = null;
    const isBehind = showRows($("tasks"), page.tasks.map(row));
    show($("total"), [total(view, cursors, page), isBehind && " · the rows hold still under the pointer"]);
    offerBulk(view, page);
    offerPages(page.next);
  });
}

/** @param {Partial<View>} changes */
function search(changes) {
  const [label, key, since] = ["label", "key", "since"].map((name) => field(name).value);
  go({ label, key, since, pages: "", ...changes });
}

holdUnderPointer($("tasks"));
field("state").onchange = () => search({ state: field("state").value });
field("since").onchange = () => search({});
form.onsubmit = (event) => {
  event.preventDefault();
  const task = field("task").value.trim();
  field("task").value = "";
  if (task) go({ task });
  else search({});
};
