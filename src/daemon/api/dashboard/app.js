// Asks the API once a second, and shows what it says.

import { count, draw, el, time } from "./chart.js";

/**
 * The parts of the API's answers that the page uses; /openapi.json has them whole.
 * @typedef {{ p50_seconds: number, p99_seconds: number } | null} Latency
 * @typedef {Record<`${"accepted" | "rejected" | "ended" | "failed"}_per_second`, number>
 *   & { wait: Latency, run: Latency }} Recent
 * @typedef {{ at: string, workers: number, running: number, queued: number, recent: Recent }} Point
 * @typedef {Omit<Point, "at"> & { name: string, handler: string, generation: number, queue: number,
 *   scheduled: number, blocked: number, removed: boolean, advice: string[],
 *   totals: Record<string, number>, shared: { connected: boolean, backlog: number } | null,
 *   hold: { reason: string, remaining_seconds: number | null } | null,
 *   old_generations: { generation: number, running: number, oldest_seconds: number }[] }} Pool
 * @typedef {{ at: string, trigger: string, error: string | null,
 *   changes: { pool: string | null, summary: string }[] }} Reload
 * @typedef {{ version: string, stopping: boolean, journal_error: string | null,
 *   config: { path: string, error: string | null, reloads: Reload[] },
 *   pools: Record<string, Pool>, orphaned: { pool: string, tasks: number }[] }} Status
 * @typedef {{ id: string, state: string, attempts: number, error: string | null, stderr?: string,
 *   key?: string, accepted_at: string, ended_at: string | null }} Task
 * @typedef {{ tasks: Task[], next: string | null }} Page
 */

const $ = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const stateFilter = /** @type {HTMLSelectElement} */ ($("state"));
const tokenField = /** @type {HTMLInputElement} */ ($("token"));

let selected = "";
/** The `after` of each page up to the one shown. @type {string[]} */
let cursors = [];
/** @type {string | null} */
let nextCursor = null;
/** Counts refreshes, so that a slow answer cannot replace a newer one. */
let round = 0;
let timer = 0;

class SignedOut extends Error {}

/**
 * @template T
 * @param {string} path
 * @returns {Promise<T>}
 */
async function api(path, method = "GET") {
  const headers = { authorization: `Bearer ${sessionStorage.getItem("token") ?? ""}` };
  const response = await fetch(`v1/${path}`, { method, headers, signal: AbortSignal.timeout(30_000) });
  if (response.status === 401) throw new SignedOut();
  const body = await response.json();
  if (!response.ok) throw new Error(body.detail);
  return body;
}

/**
 * Replaces only the children that changed, so that a click, a selection or an opened detail
 * outlives the refresh.
 * @param {string} id
 * @param {HTMLElement[]} children
 */
function show(id, children) {
  const parent = $(id);
  const old = new Map([...parent.children].map((child) => [drawn.get(child), child]));
  const wanted = children.map((child) => {
    drawn.set(child, child.outerHTML);
    const same = old.get(child.outerHTML);
    old.delete(child.outerHTML);
    return same ?? child;
  });
  for (const child of Array.from(parent.children)) if (!wanted.includes(child)) child.remove();
  wanted.forEach((child, i) => {
    if (parent.children[i] !== child) parent.insertBefore(child, parent.children[i] ?? null);
  });
}

/** Each shown element's markup as it was made. @type {WeakMap<Element, string>} */
const drawn = new WeakMap();

/** @type {(colour: string, title: string, text: string) => HTMLElement} */
const note = (colour, title, text) => el("p", `note ${colour}`, el("b", "", title), el("span", "", text));

/** @param {string} at */
function clock(at) {
  const date = new Date(at);
  const today = date.toDateString() === new Date().toDateString();
  return today ? date.toLocaleTimeString() : date.toLocaleString();
}

/** @param {unknown} error */
const message = (error) => (error instanceof Error ? error.message : `${error}`);

/** @param {Status} status */
function alerts({ config, journal_error, stopping, orphaned }) {
  const still = "The previous settings still apply.";
  return [
    ...(config.error ? [note("red", "File refused", `${config.error}\n${still}`)] : []),
    ...(journal_error ? [note("red", "Journal failing", journal_error)] : []),
    ...(stopping ? [note("orange", "Stopping", "Running tasks are finishing.")] : []),
    ...orphaned.map(({ pool, tasks }) =>
      note("orange", "No such pool", `${count(tasks)} tasks wait for ${pool} to return to the file.`),
    ),
  ];
}

/**
 * A word for how the pool is doing, and its colour.
 * @param {Pool} pool
 */
function health(pool) {
  if (pool.hold) return ["held", "red"];
  if (pool.shared?.connected === false) return ["offline", "red"];
  if (pool.recent.rejected_per_second > 0) return ["refusing", "red"];
  if (pool.removed) return ["removed", "grey"];
  if (pool.workers === 0) return ["paused", "orange"];
  if (pool.recent.failed_per_second > 0) return ["failures", "orange"];
  if (pool.queued > 0) return ["backlog", "orange"];
  return pool.running > 0 || pool.recent.ended_per_second > 0 ? ["ok", "green"] : ["idle", "grey"];
}

/** @param {Pool} pool */
function tile(pool) {
  const [word, colour] = health(pool);
  const fill = el("i", "");
  fill.style.width = `${Math.min(100, (100 * pool.running) / Math.max(1, pool.workers))}%`;
  // The button outlives its figures, so that it keeps the focus and a click that has begun.
  const tiles = Array.from($("pools").querySelectorAll("button"));
  const button = tiles.find((old) => old.name === pool.name) ?? el("button", "");
  const load = [`${pool.running}/${pool.workers} running`, `${count(pool.queued)} queued`];
  button.name = pool.name;
  button.replaceChildren(
    el("span", "spread", el("b", "", pool.name), el("span", colour, word)),
    el("span", `bar ${colour}`, fill),
    el("span", "spread quiet", ...load.map((text) => el("span", "", text))),
  );
  button.ariaPressed = `${pool.name === selected}`;
  button.onclick = () => {
    selected = pool.name;
    turnTo([]);
  };
  return button;
}

/** @param {Pool} pool */
function showPool(pool) {
  const { recent, totals, hold, shared } = pool;
  const everywhere = shared ? ` · ${count(shared.backlog)} unfinished on all machines` : "";
  $("name").textContent = pool.name;
  $("kind").textContent = `${pool.handler} · generation ${pool.generation}${everywhere}`;
  const left = hold?.remaining_seconds ? ` (${time(hold.remaining_seconds)} left)` : "";
  show("notes", [
    ...(hold ? [note("red", "Held", hold.reason + left)] : []),
    ...pool.advice.map((text) => note("blue", "Advice", text)),
    ...pool.old_generations.map(({ generation, running, oldest_seconds }) => {
      const text = `generation ${generation}: ${running} running, the oldest for ${time(oldest_seconds)}`;
      return note("violet", "Draining", text);
    }),
  ]);
  const figures = [
    ["Running", `${pool.running} / ${pool.workers}`, `${count(pool.scheduled)} scheduled`],
    ["Queued", `${count(pool.queued)} / ${count(pool.queue)}`, `${count(pool.blocked)} waiting for room`],
    ["Ended", `${count(recent.ended_per_second)}/s`, `${count(totals.succeeded)} ok, ${count(totals.failed)} failed`],
    ["Refused", `${count(recent.rejected_per_second)}/s`, `${count(totals.rejected)} in all`],
    ["Wait p50", time(recent.wait?.p50_seconds), `p99 ${time(recent.wait?.p99_seconds)}`],
    ["Run p50", time(recent.run?.p50_seconds), `p99 ${time(recent.run?.p99_seconds)}`],
  ];
  show(
    "figures",
    figures.map(([name, value, more]) =>
      el("div", "", el("dt", "quiet", name), el("dd", "", value), el("dd", "quiet", more)),
    ),
  );
}

/**
 * @param {Point[]} points
 * @param {Reload[]} reloads
 */
function showCharts(points, reloads) {
  /** @type {(name: string, colour: string, value: (p: Point) => number | undefined, look?: "area" | "limit") => import("./chart.js").Series} */
  const line = (name, colour, value, look) => ({ name, colour, look, values: points.map(value) });
  const workers = [
    line("running", "blue", (p) => p.running, "area"),
    line("limit", "grey", (p) => p.workers, "limit"),
  ];
  const rates = [
    line("accepted", "blue", (p) => p.recent.accepted_per_second),
    line("ended", "green", (p) => p.recent.ended_per_second),
  ];
  const trouble = [
    line("failed", "orange", (p) => p.recent.failed_per_second),
    line("refused", "red", (p) => p.recent.rejected_per_second, "area"),
  ];
  const times = (/** @type {"wait" | "run"} */ which) => [
    line("p50", "blue", (p) => p.recent[which]?.p50_seconds),
    line("p99", "orange", (p) => p.recent[which]?.p99_seconds),
  ];
  const charts = [
    { title: "Workers", format: count, least: 2, series: workers },
    { title: "Queue", format: count, least: 2, series: [line("queued", "orange", (p) => p.queued, "area")] },
    { title: "Errors/s", format: count, least: 2, series: trouble },
    { title: "Tasks/s", format: count, least: 2, series: rates },
    { title: "Wait", format: time, least: 0.001, series: times("wait") },
    { title: "Run time", format: time, least: 0.001, series: times("run") },
  ];
  const marks = reloads.flatMap(({ at, error, changes }) => {
    const text = error ?? changes.find((change) => change.pool === selected)?.summary;
    return text ? [{ at: Date.parse(at), refused: error !== null, text }] : [];
  });
  if (!$("charts").children.length) $("charts").append(...charts.map(() => el("figure", "")));
  const moments = points.map((point) => Date.parse(point.at));
  charts.forEach((chart, i) => draw($("charts").children[i], chart, moments, marks));
}

/**
 * Makes a request for a button, and says how it went.
 * @param {() => Promise<string>} request
 */
async function act(request) {
  $("done").textContent = await request().catch(message);
  await refresh();
}

/** @param {Task} task */
function taskRow(task) {
  const facts = [clock(task.ended_at ?? task.accepted_at), `attempts:\u00a0${task.attempts}`];
  if (task.key) facts.push(`key: ${task.key}`);
  const body = el("div", "", el("code", "", task.id), el("span", "quiet", ` · ${facts.join(" · ")}`));
  if (task.error) body.append(el("p", "red", task.error));
  if (task.stderr) {
    const last = task.stderr.trim().split("\n").at(-1) ?? "";
    body.append(el("details", "", el("summary", "quiet", `stderr: ${last}`), el("pre", "", task.stderr)));
  }
  if (task.state === "succeeded") return el("li", "", body);
  const [label, path, method] = task.ended_at ? ["Retry", "/retry", "POST"] : ["Cancel", "?wait=1s", "DELETE"];
  const button = el("button", "", label);
  button.onclick = () =>
    act(async () => {
      const after = /** @type {Task} */ (await api(`tasks/${task.id}${path}`, method));
      return `${after.id} is ${after.state}.`;
    });
  return el("li", "", body, button);
}

/** @param {Page} page */
function showTasks({ tasks, next }) {
  show("tasks", tasks.length ? tasks.map(taskRow) : [el("li", "quiet", `No ${stateFilter.value} tasks.`)]);
  nextCursor = next;
  $("older").hidden = !next;
  $("newer").hidden = !cursors.length;
  $("retry-all").hidden = stateFilter.value !== "failed" || !tasks.length;
}

/** @param {Reload} reload */
function reloadRow({ at, trigger, error, changes }) {
  const lines = error ? [el("p", "red", `Refused: ${error}`)] : changes.map((c) => el("p", "", c.summary));
  return el("li", "", el("div", "", el("p", "quiet", `${clock(at)} · ${trigger}`), ...lines));
}

/** @param {boolean} signedIn */
function showBoard(signedIn) {
  $("sign-in").hidden = signedIn;
  $("board").hidden = $("sign-out").hidden = !signedIn;
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++round;
  try {
    const status = /** @type {Status} */ (await api("status"));
    if (mine !== round) return;
    const pools = Object.values(status.pools);
    // Open on the pool that is in trouble.
    const pool = pools.find((p) => p.name === selected) ?? pools.find((p) => health(p)[1] === "red") ?? pools.at(0);
    selected = pool?.name ?? "";
    showBoard(true);
    $("about").textContent = status.version;
    $("about").title = status.config.path;
    show("alerts", alerts(status));
    show("pools", pools.map(tile));
    const reloads = status.config.reloads.map(reloadRow).reverse();
    show("reloads", reloads.length ? reloads : [el("li", "quiet", "None since the start.")]);
    if (pool) {
      showPool(pool);
      const history = /** @type {{ points: Point[] }} */ (await api(`pools/${selected}/history`));
      if (mine !== round) return;
      showCharts(history.points, status.config.reloads);
      const query = new URLSearchParams({ pool: selected, state: stateFilter.value, limit: "10" });
      if (cursors.length) query.set("after", cursors[cursors.length - 1]);
      // An overloaded daemon refuses this request alone, and the rest of the page stays live.
      const page = /** @type {Page | string} */ (await api(`tasks?${query}`).catch(message));
      if (mine !== round) return;
      if (typeof page === "string") show("tasks", [el("li", "red", page)]);
      else showTasks(page);
    }
  } catch (error) {
    if (mine !== round) return;
    if (error instanceof SignedOut) {
      showBoard(false);
      const tried = sessionStorage.getItem("token");
      return show("alerts", tried ? [note("red", "Not signed in", "The token is wrong.")] : []);
    }
    show("alerts", [note("red", "No answer from the daemon", `The figures are stale. ${message(error)}`)]);
  }
  if (!document.hidden) timer = setTimeout(refresh, 1000);
}

/** @param {string[]} page */
function turnTo(page) {
  cursors = page;
  $("done").textContent = "";
  void refresh();
}

/** @param {string} token */
function signIn(token) {
  sessionStorage.setItem("token", token.replace(/[^!-~]/g, ""));
  void refresh();
}

/** Takes the token from a sign-in link, and out of the address bar. */
function followLink() {
  const token = location.hash.match(/^#token=(.+)/)?.[1];
  if (!token) return void refresh();
  history.replaceState(null, "", location.pathname);
  signIn(new URLSearchParams(`t=${token.replaceAll("+", "%2B")}`).get("t") ?? "");
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  signIn(tokenField.value);
  tokenField.value = "";
};
$("sign-out").onclick = () => signIn("");
$("older").onclick = () => turnTo(nextCursor ? [...cursors, nextCursor] : cursors);
$("newer").onclick = () => turnTo(cursors.slice(0, -1));
$("retry-all").onclick = () =>
  confirm(`Run every failed task of ${selected} again?`) &&
  act(async () => {
    const done = /** @type {Record<string, number>} */ (await api(`pools/${selected}/retry`, "POST"));
    return `${done.retried} retried${done.remaining ? `; no room for ${done.remaining} more` : ""}.`;
  });
stateFilter.onchange = () => turnTo([]);
document.onvisibilitychange = () => void refresh();
window.onhashchange = followLink;
followLink();
