// A client and a worker for the hotpool daemon.

export { Client } from "./client.js";
export {
  BadOutput,
  Denied,
  FinalError,
  HotpoolError,
  NotFound,
  PartlySubmitted,
  PoolFull,
  Refused,
  RetryAfter,
  TaskFailed,
  Unavailable,
  WaitTimeout,
} from "./errors.js";
export { RunningTask } from "./running.js";
export { Worker } from "./worker.js";

/** @typedef {import("./types.js").Duration} Duration */
/** @typedef {import("./types.js").Filter} Filter */
/** @typedef {import("./types.js").Options} Options */
/** @typedef {import("./types.js").State} State */
/** @typedef {import("./types.js").Task} Task */
