// A worker's two pipes to the daemon.

import { Buffer } from "node:buffer";
import { once } from "node:events";
import fs from "node:fs";
import net from "node:net";
import process from "node:process";

/**
 * Takes the pipes off descriptors 0 and 1, which then lead to /dev/null and to stderr. No print,
 * library or child process can then read a task or break a reply.
 */
export class Channel {
  perProcess = Number(process.env.HOTPOOL_PER_PROCESS ?? 1);
  #input;
  #output;
  /** @type {net.Socket | undefined} */
  #pipe;
  #unsent = "";

  constructor() {
    // A child that imports the same module must keep its streams.
    delete process.env.HOTPOOL_PER_PROCESS;
    if (![0, 1, 2].every((descriptor) => fs.fstatSync(descriptor).isFIFO())) {
      throw new Error("a worker is started by the daemon: name it as a pool's `process`");
    }
    // Node has no `dup`, but Linux opens a pipe again by its name in /proc.
    this.#input = fs.openSync("/proc/self/fd/0", "r");
    this.#output = fs.openSync("/proc/self/fd/1", "w");
    replace(0, "/dev/null", "r");
    replace(1, "/proc/self/fd/2", "w");
    process.on("exit", () => this.send(""));
  }

  /** Writes at once, so that progress is seen even from a function that never yields.
   * @param {string} lines */
  send(lines) {
    const bytes = Buffer.from(this.#unsent + lines);
    this.#unsent = "";
    try {
      for (let sent = 0; sent < bytes.length;) sent += fs.writeSync(this.#output, bytes, sent);
    } catch (/** @type {any} */ error) {
      // The daemon has died, and the next one runs these tasks again.
      if (error.code === "EPIPE") process.exit(1);
      throw error;
    }
  }

  /** Writes once the promises that have settled are dealt with, so that their replies share a write.
   * @param {string} lines */
  sendSoon(lines) {
    if (!this.#unsent) queueMicrotask(() => this.send(""));
    this.#unsent += lines;
  }

  /** Passes on each line until the input ends. `readline` would also split at U+2028.
   * @param {(line: Record<string, any>) => void} take @returns {Promise<void>} */
  async read(take) {
    let partial = "";
    this.#pipe = new net.Socket({ fd: this.#input, readable: true, writable: false });
    this.#pipe.setEncoding("utf8").on("data", (chunk) => {
      const lines = String(chunk).split("\n");
      lines[0] = partial + lines[0];
      partial = lines.pop() ?? "";
      for (const line of lines) take(JSON.parse(line));
    });
    await once(this.#pipe, "close");
  }

  /** The daemon then gives its next task to another process. */
  closeInput() {
    this.#pipe?.destroy();
  }
}

/** Stands in for `dup2`: a new descriptor gets the lowest number that is free.
 * @param {number} descriptor @param {string} path @param {string} flags */
function replace(descriptor, path, flags) {
  fs.closeSync(descriptor);
  if (fs.openSync(path, flags) !== descriptor) {
    throw new Error(`another thread took descriptor ${descriptor}; make the Worker sooner`);
  }
}

/** @type {Channel | undefined} */
let channel;

/** @returns {Channel} */
export function openChannel() {
  return (channel ??= new Channel());
}
