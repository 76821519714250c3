// Gives each task to its function, alone or in a batch, and sends the replies.

import process from "node:process";

import { FinalError } from "./errors.js";
import { RunningTask, reply, toError } from "./running.js";
import { NOT_A_CALL, fromCall, fromField } from "./values.js";

/** @import { Channel } from "./channel.js" */

/** @typedef {{ task: RunningTask, input: unknown }} Call */

/**
 * @typedef {object} Handler
 * @property {(input: any, task: any) => unknown} code
 * @property {boolean} raw Whether text that it returns is the output as it is.
 * @property {{ size: number, wait: number }} [batch]
 */

export class Dispatcher {
  #handlers;
  #channel;
  #terminated = false;
  /** @type {Map<string, Call>} */
  #calls = new Map();
  /** @type {Set<Promise<void>>} */
  #runs = new Set();
  /** @type {Map<Handler, { calls: Set<Call>, timer: NodeJS.Timeout }>} */
  #gathered = new Map();

  /** @param {Map<string | null, Handler>} handlers The default is under null.
   * @param {Channel} channel */
  constructor(handlers, channel) {
    this.#handlers = handlers;
    this.#channel = channel;
  }

  /** Ends once the input has ended and every task is answered. @returns {Promise<void>} */
  async serve() {
    await this.#channel.read((line) => {
      if ("cancel" in line) this.#cancel(line.cancel);
      else if ("id" in line && !this.#terminated) this.#take(line);
    });
    for (const handler of this.#gathered.keys()) this.#startBatch(handler);
    await Promise.all(this.#runs);
    if (this.#terminated) process.exit(1);
  }

  /**
   * Cancels every task and answers none, so that the daemon decides what became of them. It sets no
   * limit on their clean-up, since the daemon kills the process after `kill_grace`.
   */
  terminate() {
    this.#terminated = true;
    for (const id of this.#calls.keys()) this.#cancel(id);
    this.#channel.closeInput();
  }

  /** @param {Record<string, any>} line */
  #take(line) {
    const task = new RunningTask(line, (lines) => this.#channel.send(lines));
    const payload = fromField("payload", line);
    // A worker with only a default function takes every payload as it is.
    const isData =
      this.#handlers.has(null) && (this.#handlers.size === 1 || payload[0] === NOT_A_CALL);
    const { name = null, input = payload } = (!isData && fromCall(payload)) || {};
    const handler = this.#handlers.get(name);
    if (!handler) return this.#channel.send(reply(task, this.#unknown(name)));
    const call = { task, input };
    this.#calls.set(task.id, call);
    if (!handler.batch) return this.#start(handler, [call]);
    const { size, wait } = handler.batch;
    const gathered = this.#gathered.get(handler) ?? {
      calls: new Set(),
      timer: setTimeout(() => this.#startBatch(handler), wait),
    };
    this.#gathered.set(handler, gathered);
    gathered.calls.add(call);
    if (gathered.calls.size >= Math.min(size, this.#channel.perProcess)) this.#startBatch(handler);
  }

  /** @param {string | null} name @returns {Error} */
  #unknown(name) {
    const names = [...this.#handlers.keys()].filter(Boolean).join(", ");
    if (name === null) {
      return new FinalError(
        `expected a payload like {"function":"…","input":…}, for one of: ${names}`,
      );
    }
    // This is worth a retry, since the code that has the function may be on its way.
    return new RangeError(`this worker has no function '${name}', only: ${names}`);
  }

  /** @param {string} id */
  #cancel(id) {
    const call = this.#calls.get(id);
    if (!call) return;
    RunningTask.cancel(call.task);
    for (const { calls } of this.#gathered.values()) {
      if (calls.delete(call)) this.#answer([call], [], false);
    }
  }

  /** @param {Handler} handler */
  #startBatch(handler) {
    const gathered = this.#gathered.get(handler);
    this.#gathered.delete(handler);
    clearTimeout(gathered?.timer);
    if (gathered?.calls.size) this.#start(handler, [...gathered.calls]);
  }

  /** @param {Handler} handler @param {Call[]} calls */
  #start(handler, calls) {
    if (calls.length > 1) {
      this.#channel.send(`${JSON.stringify({ batch: calls.map(({ task }) => task.id) })}\n`);
    }
    const run = resultsOf(handler, calls)
      .catch((thrown) => calls.map(() => toError(thrown)))
      .then((results) => {
        this.#runs.delete(run);
        this.#answer(calls, results, handler.raw);
      });
    this.#runs.add(run);
  }

  /** @param {Call[]} calls @param {unknown[]} results @param {boolean} raw */
  #answer(calls, results, raw) {
    for (const { task } of calls) this.#calls.delete(task.id);
    if (this.#terminated) return;
    const replies = calls.map(({ task }, index) => reply(task, results[index], raw));
    this.#channel.sendSoon(replies.join(""));
  }
}

/** @param {Handler} handler @param {Call[]} calls @returns {Promise<unknown[]>} */
async function resultsOf({ code, batch }, calls) {
  if (!batch) return [await code(calls[0].input, calls[0].task)];
  const results = await code(
    calls.map((call) => call.input),
    calls.map((call) => call.task),
  );
  if (!Array.isArray(results)) throw new FinalError("a batch must give an array");
  // A promise among them settles only its own task.
  const settled = await Promise.all(results.map((each) => Promise.resolve(each).catch(toError)));
  if (settled.length === calls.length) return settled;
  throw new FinalError(`a batch of ${calls.length} gave ${settled.length} results`);
}
