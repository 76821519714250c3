// The objects of the daemon's API.

/** @typedef {number | string} Duration Milliseconds, or text as in pool.toml, such as "5m". */

/**
 * @typedef {"scheduled" | "queued" | "running" | "succeeded" | "failed" | "cancelled" | "dropped"
 *   | "expired"} State
 */

/**
 * What a submit may say about a task. The daemon checks the values.
 * @typedef {object} Options
 * @property {string} [function] The worker's function to call with the payload.
 * @property {string} [key]
 * @property {string} [class]
 * @property {string[]} [labels] Up to 8 texts to find the task by.
 * @property {string} [unique] Merges it with a waiting task of this name.
 * @property {Duration} [delay]
 * @property {Duration} [timeout] The longest attempt.
 * @property {number} [retries]
 * @property {Duration} [submitTimeout] The longest wait for room in the pool.
 * @property {string} [callback]
 * @property {string} [idempotencyKey]
 * @property {string} [contentType]
 * @property {string} [traceparent]
 * @property {string} [tracestate]
 * @property {AbortSignal} [signal] Ends the call. It cancels no task.
 */

/**
 * Which tasks a call is about. A task must meet all that is given.
 * @typedef {object} Filter
 * @property {State | State[]} [state]
 * @property {string} [label]
 * @property {string} [key]
 * @property {Date | Duration} [since] A time, or how long ago. A task goes by its end or, if
 *   unfinished, by its acceptance.
 * @property {Date | Duration} [until]
 */

/**
 * A task as the API shows it. Times are RFC 3339.
 * @typedef {object} Task
 * @property {string} id
 * @property {string} pool
 * @property {State} state
 * @property {number} attempts
 * @property {string | null} error
 * @property {string} accepted_at
 * @property {string | null} started_at
 * @property {string | null} ended_at
 * @property {string} [due_at]
 * @property {string} [class]
 * @property {string} [key]
 * @property {string[]} [labels]
 * @property {string} [unique]
 * @property {string} [input]
 * @property {string} [callback]
 * @property {{ fraction?: number, message?: string }} [progress]
 * @property {string} [stderr]
 * @property {boolean} [output_cut]
 */

/** @type {ReadonlySet<State>} */
export const UNFINISHED = new Set(["scheduled", "queued", "running"]);
