// The client's calls.

import { Buffer } from "node:buffer";

import { choose } from "./address.js";
import {
  BadOutput,
  HotpoolError,
  PartlySubmitted,
  PoolFull,
  TaskFailed,
  Unavailable,
  WaitTimeout,
  refusal,
} from "./errors.js";
import { actionQuery, checkPool, searchQuery } from "./filter.js";
import { checkOptions } from "./options.js";
import { MAX_REQUESTS, Retries, Session } from "./session.js";
import { batchLine, blameBase64, newKey, submitRequest } from "./submit.js";
import { UNFINISHED } from "./types.js";
import { fromField, toDuration, toMilliseconds } from "./values.js";

/** @import { Location } from "./address.js" */
/** @import { Filter, Options, Task } from "./types.js" */

/**
 * @typedef {object} WaitOptions
 * @property {number} [timeout] Milliseconds, after which the call throws WaitTimeout.
 * @property {AbortSignal} [signal] Ends the call. It cancels no task.
 */

/** With `returnErrors`, a task's error takes its place and is not thrown.
 * @typedef {WaitOptions & { returnErrors?: boolean }} ManyOptions */

/** @typedef {{ id: string, task: Task | null, output?: string, output_base64?: string }} Outcome */

// The most tasks in one request, and about the most bytes.
const CHUNK = 1000;
const CHUNK_BYTES = 1 << 20;
// The longest that the daemon is asked to hold an answer, so that a dead link is noticed.
const HOLD = 20_000;
// The longest that a bulk action is given, which in a shared pool takes its tasks one by one.
const ACTION = 600_000;

/** Submits tasks to a daemon and reads their outcomes. It never keeps a process alive when idle. */
export class Client {
  #session;
  #held = 0;

  /**
   * It connects when first used. With no `url`, `socket` or `config`, it finds the daemon as the
   * command line does. A call keeps trying for `patience` milliseconds while the daemon is away,
   * and never makes a task twice.
   * @param {Location & { patience?: number }} [options]
   */
  constructor(options = {}) {
    checkOptions(options, ["url", "socket", "config", "token", "tokenFile", "caFile", "patience"]);
    const { patience = 30_000, ...location } = options;
    this.#session = new Session(choose(location), patience);
  }

  /**
   * Gives the task's id, once it is on disk. With `function`, the payload is that function's input:
   * any JSON value, or bytes. Without it, text and bytes are sent as they are, and any other value
   * as JSON.
   * @param {string} pool @param {unknown} [payload] @param {Options} [options]
   * @returns {Promise<string>}
   */
  async submit(pool, payload = null, options = {}) {
    checkOptions(options);
    const key = options.idempotencyKey || newKey();
    const request = submitRequest(pool, payload, options, key);
    try {
      return JSON.parse(await this.#post(pool, request, options)).id;
    } catch (error) {
      if (!(error instanceof HotpoolError)) throw error;
      blameBase64(error, payload, options);
      throw Object.assign(error, { idempotencyKey: key });
    }
  }

  /** @param {string} pool @param {Omit<import("./session.js").Request, "method">} request
   * @param {Options} options @returns {Promise<string>} */
  #post(pool, request, { submitTimeout, signal }) {
    const held = toMilliseconds(submitTimeout ?? 0);
    return this.#session.request({ ...request, method: "POST", kind: pool, held, signal });
  }

  /**
   * Submits a task for each payload, in order, and gives their ids. It waits for room for as long
   * as that takes, unless `submitTimeout` is given. `each` gives a payload options of its own. With
   * `idempotencyKey`, payload N (from 1) has the key `KEY:N`. If only some are accepted, it throws
   * PartlySubmitted.
   * @template T
   * @param {string} pool @param {Iterable<T>} payloads
   * @param {Options & { each?: (payload: T) => Options }} [given]
   * @returns {Promise<string[]>}
   */
  async submitMany(pool, payloads, given = {}) {
    checkOptions(given);
    const { each, ...options } = given;
    const key = options.idempotencyKey || newKey();
    // A payload that cannot be encoded is found before any is sent.
    const tasks = many(payloads).map((payload, index) => {
      const own = each?.(payload) ?? {};
      checkOptions(own);
      const all = { ...options, ...own };
      const line = batchLine(payload, all, own.idempotencyKey || `${key}:${index + 1}`);
      return { payload, all, line };
    });
    const lines = tasks.map(({ line }) => line);
    /** @type {(string | HotpoolError)[]} */
    const results = [];
    /** The ids of lines that were accepted behind one whose key was full, by their index.
     * @type {Map<number, string>} */
    const ahead = new Map();
    try {
      await this.#sendLines(pool, lines, options, results, ahead);
    } catch (error) {
      if (!(error instanceof HotpoolError)) throw error;
      while (results.length < lines.length) results.push(ahead.get(results.length) ?? error);
    }
    const ids = results.filter((result) => typeof result === "string");
    const cause = results.find((result) => typeof result !== "string");
    if (!cause) return ids;
    for (const [index, result] of results.entries()) {
      if (typeof result !== "string") blameBase64(result, tasks[index].payload, tasks[index].all);
    }
    const message = `${ids.length} of ${lines.length} were accepted: ${cause.message}`;
    const partly = () => Object.assign(new PartlySubmitted(message, { cause }), { results });
    throw Object.assign(ids.length ? partly() : cause, { idempotencyKey: key });
  }

  /** @param {string} pool @param {string[]} lines @param {Options} options
   * @param {(string | HotpoolError)[]} results @param {Map<number, string>} ahead
   * @returns {Promise<void>} */
  async #sendLines(pool, lines, options, results, ahead) {
    const path = `/v1/pools/${encodeURIComponent(pool)}/batch`;
    let retries = new Retries();
    while (results.length < lines.length) {
      const start = results.length;
      let body = "";
      for (const line of lines.slice(start, start + CHUNK)) {
        if (body.length <= CHUNK_BYTES) body += line;
      }
      /** @type {HotpoolError} */
      let obstacle = new Unavailable("the daemon left a batch unanswered");
      const answers = [...parseLines(await this.#post(pool, { path, body }, options))];
      for (const result of answers) {
        const outcome = result.id ?? refusal(result.code, result.error);
        if (outcome instanceof PoolFull || outcome instanceof Unavailable) {
          // All are sent again from here. Idempotency keys keep each to one task.
          for (const [n, { id }] of answers.entries()) if (id) ahead.set(start + n, id);
          obstacle = outcome;
          break;
        }
        results.push(outcome);
      }
      const full = obstacle instanceof PoolFull;
      if (full && options.submitTimeout !== undefined) throw obstacle;
      const limit = full ? Infinity : this.#session.patience();
      if (results.length > start) retries = new Retries();
      else if (!(await retries.pause(limit, options.signal))) throw obstacle;
    }
  }

  /** The task as it stands. @param {string} id @returns {Promise<Task>} */
  get(id) {
    return this.#json("GET", `/v1/tasks/${encodeURIComponent(id)}`);
  }

  /** What was submitted. A task that succeeded has it only under its pool's `keep_payload`.
   * @param {string} id @returns {Promise<Buffer>} */
  payload(id) {
    const path = `/v1/tasks/${encodeURIComponent(id)}/payload`;
    return this.#session.requestBytes({ method: "GET", path });
  }

  /** The end of what the task has printed so far. @param {string} id @returns {Promise<string>} */
  async logs(id) {
    const path = `/v1/tasks/${encodeURIComponent(id)}/logs`;
    const lines = (await this.#session.request({ method: "GET", path })).trim().split("\n");
    return lines.map((line) => JSON.parse(line).text ?? "").join("");
  }

  /** Cancels the task. One that is running may take a moment to stop, or finish first.
   * @param {string} id @returns {Promise<Task>} */
  cancel(id) {
    return this.#json("DELETE", `/v1/tasks/${encodeURIComponent(id)}`);
  }

  /** The task once it has ended, in any way.
   * @param {string} id @param {WaitOptions} [options] @returns {Promise<Task>} */
  async wait(id, options = {}) {
    return ended((await this.#outcomes([id], options, false))[0]);
  }

  /** Waits for the task, and gives its output as read from JSON, or throws TaskFailed.
   * @param {string} id @param {WaitOptions} [options] @returns {Promise<any>} */
  async result(id, options = {}) {
    return resultOf((await this.#outcomes([id], options, true))[0]);
  }

  /** As `result`, but byte for byte: for a command, a url, or a function that gives bytes.
   * @param {string} id @param {WaitOptions} [options] @returns {Promise<Buffer>} */
  async output(id, options = {}) {
    return outputOf((await this.#outcomes([id], options, true))[0]);
  }

  /** The `result` of each task, in order, once all have ended.
   * @param {Iterable<string>} ids @param {ManyOptions} [options] @returns {Promise<any[]>} */
  async results(ids, options = {}) {
    return readEach(await this.#outcomes(many(ids), options, true), resultOf, options);
  }

  /** As `results`, with the `output` of each task.
   * @param {Iterable<string>} ids @param {ManyOptions} [options] @returns {Promise<any[]>} */
  async outputs(ids, options = {}) {
    return readEach(await this.#outcomes(many(ids), options, true), outputOf, options);
  }

  /** A line for each id, once its task has ended or the time is up.
   * @param {string[]} ids @param {WaitOptions} options @param {boolean} output
   * @returns {Promise<Outcome[]>} */
  async #outcomes(ids, options, output) {
    checkOptions(options, ["timeout", "signal", "returnErrors"]);
    const { timeout = Infinity, signal } = options;
    if (typeof timeout !== "number" || Number.isNaN(timeout)) {
      throw new TypeError("the timeout of a wait must be a number of milliseconds");
    }
    // An id of any other type would never match an answer's.
    if (!ids.every((id) => typeof id === "string")) throw new TypeError("an id must be a string");
    const deadline = performance.now() + timeout;
    const found = new Map();
    // The next to ask about are at the end.
    const pending = [...new Set(ids)].reverse();
    let retries = new Retries();
    while (pending.length) {
      const asked = pending.splice(-CHUNK).reverse();
      const lastLook = performance.now() >= deadline;
      const lines = await this.#ask({ ids: asked, output }, deadline, signal);
      for (const line of lines) found.set(line.id, line);
      const again = asked.filter(
        (id) => !found.has(id) || (!lastLook && unfinished(found.get(id))),
      );
      pending.push(...again.reverse());
      if (again.length === asked.length) await retries.pause(Infinity, signal, deadline);
      else retries = new Retries();
    }
    return ids.map((id) => found.get(id));
  }

  /** Lines for at least the first id. It is repeated here, to wait only for the time left.
   * @param {object} question @param {number} deadline @param {AbortSignal} [signal]
   * @returns {Promise<Outcome[]>} */
  async #ask(question, deadline, signal) {
    /** @param {number} held */
    const askOnce = async (held) => {
      const body = JSON.stringify({ ...question, wait: toDuration(held) });
      const request = { method: "POST", path: "/v1/outcomes", body, held, deadline, signal };
      return parseLines(
        await this.#session.request({ ...request, once: true, kind: held ? "/" : "" }),
      );
    };
    let outage;
    for (;;) {
      const hold = Math.min(deadline - performance.now(), HOLD);
      try {
        let lines = [];
        // Where too many requests are being held already, this one is not.
        if (hold > 0 && this.#held < MAX_REQUESTS) {
          this.#held++;
          lines = await askOnce(hold).finally(() => this.#held--);
        }
        if (!lines.length) lines = await askOnce(0);
        if (lines.length) return lines;
        throw new Unavailable("the daemon cannot read its tasks now");
      } catch (error) {
        if (!(error instanceof Unavailable)) throw error;
        outage ??= new Retries();
        if (!(await outage.pause(this.#session.patience(), signal, deadline))) throw error;
      }
    }
  }

  /**
   * Up to `limit` tasks (100, or `Infinity` for all): newest first, the unfinished before the rest.
   * @param {string | null} [pool] With none, every pool's.
   * @param {Filter & { limit?: number }} [options] @returns {Promise<Task[]>}
   */
  async list(pool = null, { limit = 100, ...filter } = {}) {
    const query = searchQuery(pool, filter);
    /** @type {Task[]} */
    const tasks = [];
    while (tasks.length < limit) {
      query.set("limit", String(Math.min(CHUNK, limit - tasks.length)));
      const page = await this.#json("GET", `/v1/tasks?${query}`);
      if (page.partial) {
        throw refusal("unavailable", "shared pools cannot be searched while NATS is away");
      }
      tasks.push(...page.tasks);
      if (page.next === null) break;
      query.set("after", page.next);
    }
    return tasks;
  }

  /** How many tasks match.
   * @param {string | null} [pool] @param {Filter} [filter] @returns {Promise<number>} */
  async count(pool = null, filter = {}) {
    const { count } = await this.#json(
      "GET",
      `/v1/tasks?count=true&limit=1&${searchQuery(pool, filter)}`,
    );
    if (count.exact) return count.total;
    return (await this.list(pool, { ...filter, limit: Infinity })).length;
  }

  /**
   * Cancels the pool's unfinished tasks that match, and gives how many. Running tasks count,
   * although they may take a moment to stop, or finish first.
   * @param {string} pool @param {Filter} [filter] @returns {Promise<number>}
   */
  async cancelAll(pool, filter = {}) {
    const { cancelled, stopping } = await this.#act(pool, `cancel?${actionQuery(filter)}`);
    return cancelled + stopping;
  }

  /**
   * Queues the pool's failed tasks again, or those that match, and gives their ids. It waits for
   * room for as long as that takes.
   * @param {string} pool @param {Filter & { signal?: AbortSignal }} [options]
   * @returns {Promise<string[]>}
   */
  async retryAll(pool, options = {}) {
    checkOptions(options);
    const { signal, ...filter } = options;
    const query = actionQuery(filter);
    const ids = [];
    let retries = new Retries();
    for (;;) {
      const done = await this.#act(pool, `retry?ids=true&wait=5s&${query}`);
      ids.push(...done.ids);
      if (!done.next) return ids;
      query.set("after", done.next);
      if (done.ids.length) retries = new Retries();
      await retries.pause(Infinity, signal);
    }
  }

  /** It is not repeated, since the second answer would leave out what the first try did.
   * @param {string} pool @param {string} action @returns {Promise<any>} */
  async #act(pool, action) {
    checkPool(pool);
    const path = `/v1/pools/${encodeURIComponent(pool)}/${action}`;
    return JSON.parse(
      await this.#session.request({ method: "POST", path, held: ACTION, once: true }),
    );
  }

  /** @param {string} method @param {string} path @returns {Promise<any>} */
  async #json(method, path) {
    return JSON.parse(await this.#session.request({ method, path }));
  }

  /** Closes the idle connections. The client can still be used. */
  close() {
    this.#session.close();
  }
}

/** @template T @param {Iterable<T>} values @returns {T[]} */
function many(values) {
  if (typeof values === "string" || ArrayBuffer.isView(values)) {
    throw new TypeError("expected many values, not one");
  }
  return [...values];
}

/** @param {string} answer @returns {any[]} */
function parseLines(answer) {
  return JSON.parse(`[${answer.trim().replaceAll("\n", ",")}]`);
}

/** @param {Outcome} outcome @returns {boolean} */
function unfinished({ task }) {
  return task !== null && UNFINISHED.has(task.state);
}

/** @param {Outcome} outcome @returns {Task} */
function ended({ id, task }) {
  if (!task) throw refusal("unknown_task", `there is no task "${id}", or it is no longer kept`);
  if (UNFINISHED.has(task.state)) throw new WaitTimeout(task, `is still ${task.state}`);
  return task;
}

/** @param {Outcome} outcome @returns {string | Buffer} */
function wholeOutput(outcome) {
  const task = ended(outcome);
  if (task.state !== "succeeded") {
    throw new TaskFailed(task, task.error ? `${task.state}: ${task.error}` : task.state);
  }
  if (task.output_cut) {
    throw new BadOutput(task, "succeeded, but its output was cut at the pool's max_output");
  }
  return fromField("output", outcome);
}

/** @param {Outcome} outcome @returns {Buffer} */
function outputOf(outcome) {
  const output = wholeOutput(outcome);
  return typeof output === "string" ? Buffer.from(output) : output;
}

/** @param {Outcome} outcome @returns {unknown} */
function resultOf(outcome) {
  const output = wholeOutput(outcome);
  try {
    // Bytes that are not UTF-8 are not JSON either.
    return output.length ? JSON.parse(typeof output === "string" ? output : "") : null;
  } catch {
    throw new BadOutput(
      ended(outcome),
      "succeeded, but its output is not JSON; read it with `output`",
    );
  }
}

/** @param {Outcome[]} outcomes @param {(outcome: Outcome) => unknown} read
 * @param {ManyOptions} options @returns {unknown[]} */
function readEach(outcomes, read, { returnErrors }) {
  return outcomes.map((outcome) => {
    try {
      return read(outcome);
    } catch (error) {
      if (returnErrors) return error;
      throw error;
    }
  });
}
