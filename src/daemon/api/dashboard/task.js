// One task, opened: its times and labels, and its input, log and output.

import { taskButton } from "./actions.js";
import { json, pathOf, Refusal, request } from "./api.js";
import { $, el, show } from "./dom.js";
import { cause, clock, many, plain, progress, time } from "./format.js";
import { poll } from "./poll.js";
import { stateWord } from "./tasks.js";
import { go, only, view } from "./view.js";

/** @import { Chunk, Task } from "./types.js" */

/** The bytes of an input or an output that are fetched to be shown. */
const SHOWN = 16 * 1024;
const dialog = /** @type {HTMLDialogElement} */ ($("task"));

/** @param {Task} task */
function facts(task) {
  const { pool, started_at, ended_at, labels = [] } = task;
  const at = (/** @type {string | null=} */ moment) => moment && clock(moment);
  // The list's filter may not match this task, so these links start afresh.
  const tag = (/** @type {"label" | "key"} */ name, /** @type {string} */ text) => {
    return el("a", { class: "tag", href: only({ pool, [name]: text }) }, text);
  };
  const rows = Object.entries({
    State: stateWord(task),
    Progress: progress(task),
    Pool: pool,
    Attempts: `${task.attempts}`,
    Labels: labels.length > 0 && el("span", "", ...labels.map((label) => tag("label", label))),
    Key: task.key && tag("key", task.key),
    Class: task.class,
    Unique: task.unique,
    Callback: task.callback,
    Accepted: at(task.accepted_at),
    Due: at(task.due_at),
    Started: at(started_at),
    Ended: at(ended_at),
    // Any other task may have ended long after its last attempt did.
    Ran: ["succeeded", "failed"].includes(task.state) && started_at && ended_at && time((Date.parse(ended_at) - Date.parse(started_at)) / 1000),
  });
  return rows.map(([name, value]) => value && el("div", { "data-key": name }, el("dt", "quiet", name), el("dd", "", value)));
}

/** @type {(path: string, name: string) => Promise<void>} */
async function save(path, name) {
  const href = URL.createObjectURL(await (await request(path)).blob());
  el("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/**
 * The start of a task's payload or output, and a way to save all of it.
 * @type {(id: string, part: "payload" | "output", signal: AbortSignal) => Promise<HTMLElement[]>}
 */
async function bytesOf(id, part, signal) {
  const path = `${pathOf("tasks", id)}/${part}`;
  const response = await request(path, { signal }).catch((error) => {
    if (error instanceof Refusal) return error;
    throw error;
  });
  if (response instanceof Refusal) return [el("p", "quiet", response.message)];
  const [reader, blocks] = [response.body?.getReader(), /** @type {Uint8Array<ArrayBuffer>[]} */ ([])];
  let [size, block] = [0, await reader?.read()];
  while (block?.value) {
    blocks.push(block.value);
    size += block.value.length;
    block = size > SHOWN ? void reader?.cancel() : await reader?.read();
  }
  if (!size) return [el("p", "quiet", "Empty.")];
  const text = await new Blob(blocks).slice(0, SHOWN).text();
  const button = el("button", { type: "button", "data-key": id }, "Save");
  button.onclick = () => save(path, `${id}.${part}`).catch((error) => alert(cause(error)));
  const extent = size > SHOWN ? `The first ${many(SHOWN, "byte")} ` : `${many(size, "byte")} `;
  // An input is shown exactly, since an odd character in it may be why the task failed.
  return [el("pre", "", part === "output" ? plain(text) : text), el("p", "quiet", extent, button)];
}

/** @type {(task: Task, signal: AbortSignal) => Promise<string>} */
async function logOf({ id, state, stderr = "" }, signal) {
  // Afterwards, a command's stdout is shown as its output.
  if (state !== "running") return plain(stderr);
  const lines = (await (await request(`${pathOf("tasks", id)}/logs`, { signal })).text()).trim().split("\n");
  const chunks = /** @type {Chunk[]} */ (lines.map((line) => JSON.parse(line))).filter(({ text }) => text);
  const texts = chunks.map(({ attempt, skipped, text }, place) => {
    const begins = attempt !== (chunks[place - 1]?.attempt ?? 1) ? `[attempt ${attempt}]\n` : "";
    return begins + (skipped ? `[${many(skipped, "byte")} skipped]\n` : "") + text;
  });
  return plain(texts.join(""));
}

/** @type {(id: string, ended: AbortSignal) => void} */
export function watchTask(id, ended) {
  show($("task-id"), [id]);
  for (const part of dialog.querySelectorAll("[data-part]")) show(part, []);
  dialog.append($("said"));
  dialog.showModal();
  ended.addEventListener("abort", () => {
    document.body.append($("said"));
    dialog.close();
  });

  /** What is fetched only when the task has moved on. @type {{ stage: string, parts: HTMLElement[][] }=} */
  let known;
  const ask = async (/** @type {AbortSignal} */ signal) => {
    const task = /** @type {Task} */ (await json(pathOf("tasks", id), { signal }));
    const stage = `${task.state} ${task.attempts} ${task.ended_at} ${task.input}`;
    const same = known?.stage === stage ? known : undefined;
    const output = () => (task.ended_at ? bytesOf(id, "output", signal) : [el("p", "quiet", "None until it has ended.")]);
    const [parts, log] = await Promise.all([
      same?.parts ?? Promise.all([bytesOf(id, "payload", signal), output()]),
      logOf(task, signal),
    ]);
    return { task, stage, parts, log };
  };
  void poll(ended, $("task-stale"), ask, ({ task, ...fetched }) => {
    show($("task-action"), [taskButton(task)]);
    show($("facts"), facts(task));
    show($("error"), task.error ? [el("h3", "", "Error"), el("pre", "red", plain(task.error))] : []);
    if (fetched.parts !== known?.parts) {
      const [input, output] = fetched.parts;
      show($("input"), [el("h3", "", "Input"), ...input]);
      show($("output"), [el("h3", "", task.output_cut ? "Output, cut at max_output" : "Output"), ...output]);
    }
    const old = $("log").querySelector("pre");
    const isAtEnd = !old || old.scrollHeight - old.scrollTop - old.clientHeight < 4;
    show($("log"), [el("h3", "", "Log"), fetched.log ? el("pre", "", fetched.log) : el("p", "quiet", "Nothing.")]);
    if (isAtEnd) $("log").querySelector("pre")?.scrollTo(0, 1e9);
    known = fetched;
  });
}

dialog.onclose = () => view().task && !dialog.open && !$("board").hidden && go({ task: "" });
$("close").onclick = () => dialog.close();
