// The worker of a `process` pool.

import process from "node:process";

import { openChannel } from "./channel.js";
import { Dispatcher } from "./dispatcher.js";

/** @import { Handler } from "./dispatcher.js" */
/** @import { RunningTask } from "./running.js" */

/** The functions that a `process` pool runs. Any program may import the module that has one. */
export class Worker {
  /** @type {Map<string | null, Handler>} */
  #handlers = new Map();

  constructor() {
    // The daemon started this process, and the rest of the module may start children.
    if (process.env.HOTPOOL_PER_PROCESS) openChannel();
  }

  /**
   * Adds a plain or async function, which a submit then names with `function`.
   * @param {string} name @param {(input: any, task: RunningTask) => unknown} code @returns {this}
   */
  function(name, code) {
    return this.#add(name, { code, raw: false });
  }

  /**
   * Adds the function for payloads that name none, such as those of `submit --lines`. It is given
   * the payload as text, or as a Buffer if that is not UTF-8. Text or bytes that it returns are the
   * output as they are, and any other value is written as JSON.
   * @param {(payload: any, task: RunningTask) => unknown} code @returns {this}
   */
  default(code) {
    return this.#add(null, { code, raw: true });
  }

  /**
   * Adds a function that is given up to `size` inputs, gathered for up to `wait` milliseconds. It
   * returns a result for each, and an Error among them fails that task. A `name` of null makes it
   * the default.
   * @param {string | null} name @param {{ size: number, wait?: number }} options
   * @param {(inputs: any[], tasks: RunningTask[]) => unknown[] | Promise<unknown[]>} code
   * @returns {this}
   */
  batch(name, { size, wait = 10 }, code) {
    if (!(size >= 1)) throw new RangeError(`size is ${size}, expected 1 or more`);
    return this.#add(name, { code, raw: name === null, batch: { size, wait } });
  }

  /** @param {string | null} name @param {Handler} handler @returns {this} */
  #add(name, handler) {
    if (this.#handlers.has(name)) {
      throw new Error(`this worker already has a function ${name ?? "for the default"}`);
    }
    this.#handlers.set(name, handler);
    return this;
  }

  /**
   * Reports ready, and runs tasks until the daemon has no more for this process. Close your own
   * resources afterwards, so that the process can exit.
   * @returns {Promise<void>}
   */
  async run() {
    if (!this.#handlers.size) throw new Error("this worker has no functions");
    const channel = openChannel();
    const dispatcher = new Dispatcher(this.#handlers, channel);
    const terminate = () => dispatcher.terminate();
    // This lets `finally` blocks run, unless the program handles the signal itself.
    if (!process.listenerCount("SIGTERM")) process.once("SIGTERM", terminate);
    // The first line break ends anything that was printed before the pipes were taken.
    channel.send('\n{"ready":true}\n');
    await dispatcher.serve();
    process.off("SIGTERM", terminate);
  }
}
