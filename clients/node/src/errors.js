// What the client throws, and what a worker's function may throw.

/** @import { Duration, Task } from "./types.js" */

/** The base of the client's errors. */
export class HotpoolError extends Error {
  name = this.constructor.name;
  /**
   * The API's code, such as "too_large", if the daemon gave one.
   * @type {string | undefined}
   */
  code;
  /**
   * Set by a submit that failed. Repeating it with this key cannot make a second task.
   * @type {string | undefined}
   */
  idempotencyKey;
}

/** The daemon stayed away, silent or unable to store tasks for the client's `patience`. */
export class Unavailable extends HotpoolError {}

/** The daemon refused the request. */
export class Refused extends HotpoolError {}

/** The pool has no room now. */
export class PoolFull extends Refused {}

/** There is no such pool or task, or the task is no longer kept. */
export class NotFound extends Refused {}

/** The token is missing, wrong or lacks the right, or this user may not use the socket. */
export class Denied extends Refused {}

/** Some payloads of a `submitMany` were accepted, and some were not. */
export class PartlySubmitted extends HotpoolError {
  /**
   * For each payload, its task's id or the reason that it has none.
   * @type {(string | HotpoolError)[]}
   */
  results = [];
}

/** An error about one task. */
export class TaskError extends HotpoolError {
  /** @param {Task} task @param {string} what */
  constructor(task, what) {
    super(`task ${task.id} ${what}`);
    this.task = task;
  }
}

/** The task ended without success: `task.state` says how. */
export class TaskFailed extends TaskError {}

/** The task had not ended in time. It goes on. */
export class WaitTimeout extends TaskError {}

/** The task succeeded, but its output was cut or is not JSON. */
export class BadOutput extends TaskError {}

/** Throw it in a worker to fail the task for good, whatever `retries` says. */
export class FinalError extends Error {
  name = "FinalError";
}

/** Throw it in a worker when the downstream asks for a pause. No `delay` means a second. */
export class RetryAfter extends Error {
  name = "RetryAfter";

  /** @param {Duration | null} [delay] @param {string} [reason] */
  constructor(delay, reason = "the worker asked for a pause") {
    super(reason);
    this.delay = delay;
  }
}

const BY_CODE = new Map([
  ["full", PoolFull],
  ["key_full", PoolFull],
  ["unknown_pool", NotFound],
  ["unknown_task", NotFound],
  ["unauthorized", Denied],
  ["forbidden", Denied],
  ["overloaded", Unavailable],
  ["slow_client", Unavailable],
  ["stopping", Unavailable],
  ["unavailable", Unavailable],
]);

/** @param {string} code @param {string} detail @returns {HotpoolError} */
export function refusal(code, detail) {
  return Object.assign(new (BY_CODE.get(code) ?? Refused)(detail), { code });
}

/** The message of anything that was thrown. @param {unknown} error @returns {string} */
export function messageOf(error) {
  return error instanceof Error ? error.message || error.name : String(error);
}
