// A task within a worker, and its reply.

import { format, inspect, types } from "node:util";

import { FinalError, RetryAfter, messageOf } from "./errors.js";
import { asBytes, toData, toDuration, toField, toJson, wellFormed } from "./values.js";

// The characters sent of a message. The daemon keeps no more, and ends a worker for a huge line.
const MAX_TEXT = 8192;
// A pause whose length is not given, and the longest that is asked for.
const USUAL_PAUSE = 1000;
const MAX_PAUSE = 86_400_000;

/** What a function gets after its input. */
export class RunningTask {
  #send;
  #controller = new AbortController();
  #isCancelled = false;

  /** @param {Record<string, any>} line @param {(lines: string) => void} send */
  constructor(line, send) {
    this.#send = send;
    /** The same for every attempt. @type {string} */
    this.id = line.id;
    /** From 1. @type {number} */
    this.attempt = line.attempt;
    /** @type {string | undefined} */
    this.key = line.key;
    /** @type {string | undefined} */
    this.class = line.class;
    /** @type {string | undefined} */
    this.traceparent = line.traceparent;
    /** @type {string | undefined} */
    this.tracestate = line.tracestate;
  }

  /** Aborted when the task is cancelled or times out. Its result is then dropped.
   * @returns {AbortSignal} */
  get signal() {
    return this.#controller.signal;
  }

  /** Whether it was cancelled. Unlike `signal`, this makes no object, which would take longer than
   * the rest of a quick task. @internal @param {RunningTask} task @returns {boolean} */
  static isCancelled(task) {
    return task.#isCancelled;
  }

  /** @internal @param {RunningTask} task */
  static cancel(task) {
    task.#isCancelled = true;
    task.#controller.abort();
  }

  /** Shows how far the task is, from 0 to 1. @param {number} fraction @param {string} [message] */
  progress(fraction, message) {
    const progress = Math.min(1, Math.max(0, fraction || 0));
    const text = message === undefined ? undefined : toText(String(message));
    this.#send(toLine({ task: this.id, progress, message: text }));
  }

  /** Adds to this task's own log, as `console.log` would write it. @param {unknown[]} values */
  log(...values) {
    this.#send(toLine({ task: this.id, log: toText(format(...values)) }));
  }
}

/** @param {object} value @returns {string} */
function toLine(value) {
  return `${JSON.stringify(value)}\n`;
}

/** @param {string} text @returns {string} */
function toText(text) {
  const half = MAX_TEXT / 2;
  return wellFormed(
    text.length > MAX_TEXT ? `${text.slice(0, half)} … ${text.slice(-half)}` : text,
  );
}

/** @param {unknown} value @returns {value is Error} */
function isError(value) {
  return value instanceof Error || types.isNativeError(value);
}

/** Anything can be thrown. @param {unknown} thrown @returns {Error} */
export function toError(thrown) {
  if (isError(thrown)) return thrown;
  // The value's own way to show itself might throw too.
  return new Error(`the function threw ${inspect(thrown, { customInspect: false })}`);
}

/** The lines that end a task with a value or an error. With `raw`, text is not quoted.
 * @param {RunningTask} task @param {unknown} result @param {boolean} [raw] @returns {string} */
export function reply(task, result, raw = false) {
  try {
    return replyOrThrow(task, result, raw);
  } catch {
    // An error's own getters may throw, and a task with no reply would run for ever.
    const retry = !(result instanceof FinalError);
    return toLine({ id: task.id, error: "the function's error cannot be read", retry });
  }
}

/** @param {RunningTask} task @param {unknown} result @param {boolean} raw @returns {string} */
function replyOrThrow(task, result, raw) {
  const { id } = task;
  // A function that saw the cancel may have returned with half of its work done.
  if (RunningTask.isCancelled(task)) return toLine({ id, error: "cancelled" });
  if (isError(result)) return failure(id, result);
  try {
    const output = raw ? toData(result) : (asBytes(result) ?? toJson(result));
    return toLine({ id, ...toField("output", output) });
  } catch (error) {
    // The work is done, and another attempt would only repeat it.
    return failure(id, new FinalError(`the result cannot be sent as JSON: ${messageOf(error)}`));
  }
}

/** @param {string} id @param {Error} error @returns {string} */
function failure(id, error) {
  const ours = error instanceof FinalError || error instanceof RetryAfter;
  const line = {
    id,
    error: toText(ours ? messageOf(error) : `${error.name}: ${error.message}`),
    retry: error instanceof FinalError ? false : undefined,
    retry_after: error instanceof RetryAfter ? toPause(error.delay) : undefined,
  };
  return toLine({ task: id, log: toText(inspect(error)) }) + toLine(line);
}

/** @param {RetryAfter["delay"]} delay @returns {string} */
function toPause(delay) {
  if (typeof delay === "string") return toText(delay);
  const length = Number(delay ?? NaN);
  return toDuration(Number.isNaN(length) ? USUAL_PAUSE : Math.min(length, MAX_PAUSE));
}
