// Requests to the daemon, on kept connections, repeated until they are answered.

import { Buffer } from "node:buffer";
import http from "node:http";
import https from "node:https";
import process from "node:process";
import { setTimeout as sleep } from "node:timers/promises";

import { HotpoolError, Unavailable, messageOf, refusal } from "./errors.js";

/** @import { Route, Tcp, Unix } from "./address.js" */

/**
 * A request that is safe to repeat.
 * @typedef {object} Request
 * @property {string} method
 * @property {string} path
 * @property {string | Buffer} [body]
 * @property {Record<string, string>} [headers]
 * @property {string} [kind] It takes turns only with others of its kind.
 * @property {number} [held] How long the daemon may hold the answer back.
 * @property {number} [deadline] A silence ends it soon after this time.
 * @property {boolean} [once] Whether the caller does the repeating.
 * @property {AbortSignal} [signal]
 */

// The requests of one kind that are under way. Others wait their turn, so that a `Promise.all` of
// thousands does not take every connection of the daemon.
export const MAX_REQUESTS = 64;
// A daemon that this client has never reached gets less time, since the address may be wrong.
const FIRST_PATIENCE = 3000;
// The least that an answer is waited for. It is over the default `submit_timeout` of a pool.
const MIN_SILENCE = 10_000;
// How long an answer is waited for once the time of its call is up.
const LAST_SILENCE = 1000;
const MAX_TIMER = 2 ** 31 - 1;

class Silence extends Error {}

/** Paces the repeats of one call, and ends them. */
export class Retries {
  #began = performance.now();
  #pause = 5;

  /** False, at once, if `limit` has passed since the start, or the deadline has.
   * @param {number} limit @param {AbortSignal} [signal] @param {number} [deadline]
   * @returns {Promise<boolean>} */
  async pause(limit, signal, deadline = Infinity) {
    const left = Math.min(this.#began + limit, deadline) - performance.now();
    if (left <= 0) return false;
    await sleep(Math.min(this.#pause, left), undefined, { signal }).catch(() => {});
    signal?.throwIfAborted();
    this.#pause = Math.min(this.#pause * 2, 500);
    return true;
  }
}

export class Session {
  #address;
  #patience;
  #reached = false;
  // The daemon gives this to its processes, and by it knows a submit of a running task.
  #parent = process.env.HOTPOOL_PARENT ? { "hotpool-parent": process.env.HOTPOOL_PARENT } : {};
  /** @type {Map<string, { agent: http.Agent, running: number, waiting: Set<() => void> }>} */
  #kinds = new Map();

  /** @param {Tcp | Unix} address @param {number} patience */
  constructor(address, patience) {
    this.#address = address;
    this.#patience = patience;
  }

  /** The body of a successful answer. @param {Request} request @returns {Promise<string>} */
  async request(request) {
    return (await this.requestBytes(request)).toString();
  }

  /** @param {Request} request @returns {Promise<Buffer>} */
  async requestBytes(request) {
    let retries;
    for (;;) {
      try {
        return await this.#inTurn(request);
      } catch (error) {
        request.signal?.throwIfAborted();
        // A silence has taken all the patience already.
        if (!(error instanceof Unavailable) || error.cause instanceof Silence) throw error;
        this.#address.lost();
        if (request.once) throw error;
        retries ??= new Retries();
        if (!(await retries.pause(this.patience(), request.signal))) throw error;
      }
    }
  }

  /** How long to keep trying. @returns {number} */
  patience() {
    return this.#reached ? this.#patience : Math.min(this.#patience, FIRST_PATIENCE);
  }

  /** @param {Request} request @returns {Promise<Buffer>} */
  async #inTurn(request) {
    const { kind = "", held = 0, deadline = Infinity, signal } = request;
    signal?.throwIfAborted();
    const timeout = Math.round(Math.min(Math.max(this.#patience, MIN_SILENCE) + held, MAX_TIMER));
    const Agent = this.#address.secure ? https.Agent : http.Agent;
    const turns = this.#kinds.get(kind) ?? {
      agent: new Agent({ keepAlive: true }),
      running: 0,
      waiting: new Set(),
    };
    this.#kinds.set(kind, turns);
    if (turns.running < MAX_REQUESTS) turns.running++;
    else await waitIn(turns.waiting, timeout, signal);
    try {
      const left = Math.max(0, Math.round(deadline - performance.now()));
      return await this.#once(request, turns.agent, Math.min(timeout, left + LAST_SILENCE));
    } finally {
      const [next] = turns.waiting;
      if (next) next();
      else turns.running--;
    }
  }

  /** @param {Request} request @param {http.Agent} agent @param {number} timeout
   * @returns {Promise<Buffer>} */
  async #once(request, agent, timeout) {
    /** @type {Route | undefined} */
    let route;
    let answer;
    try {
      route = await this.#address.route(request.path);
      const { method, signal } = request;
      const headers = { ...route.headers, ...this.#parent, ...request.headers };
      const options = { ...route, method, headers, agent, timeout, signal };
      answer = await exchange(this.#address.secure ? https : http, options, request.body);
    } catch (/** @type {any} */ cause) {
      if (cause instanceof HotpoolError || cause instanceof TypeError) throw cause;
      const problem = `the daemon at ${this.#address.name}: ${messageOf(cause)}`;
      if (cause.code === "EACCES") throw refusal("forbidden", `may not use ${problem}`);
      let hint = this.#reached ? "" : " (HOTPOOL_SOCKET or HOTPOOL_URL can name one)";
      if (/CERT|UNABLE_TO_VERIFY/.test(cause.code)) {
        hint = " (caFile or HOTPOOL_CA_FILE can name a CA to trust)";
      }
      throw new Unavailable(`cannot reach ${problem}${hint}`, { cause });
    } finally {
      route?.release?.();
    }
    this.#reached = true;
    if (answer.status < 300 && answer.body) return answer.body;
    throw this.#refusal(answer.status, answer.body?.toString());
  }

  /** @param {number} status @param {string} [json] @returns {HotpoolError} */
  #refusal(status, json = "") {
    try {
      const { code, detail } = JSON.parse(json);
      if (typeof code === "string" && typeof detail === "string") return refusal(code, detail);
    } catch {
      // A proxy or another server has answered.
    }
    const detail = `${this.#address.name} answered ${status}, and the answer is not hotpool's`;
    if ([408, 429, 502, 503, 504].includes(status)) return new Unavailable(detail);
    return refusal([401, 403].includes(status) ? "forbidden" : "not_hotpool", detail);
  }

  close() {
    for (const { agent } of this.#kinds.values()) {
      for (const socket of Object.values(agent.freeSockets).flat()) socket?.destroy();
    }
  }
}

/** Waits until the function that it adds to `waiting` is called.
 * @param {Set<() => void>} waiting @param {number} timeout @param {AbortSignal} [signal]
 * @returns {Promise<void>} */
function waitIn(waiting, timeout, signal) {
  return new Promise((resolve, reject) => {
    /** @param {() => void} settle */
    const leave = (settle) => () => {
      waiting.delete(start);
      clearTimeout(timer);
      signal?.removeEventListener("abort", giveUp);
      settle();
    };
    const start = leave(resolve);
    const giveUp = leave(() => {
      const message = `this client's earlier requests took over ${timeout} ms`;
      reject(new Unavailable(message, { cause: new Silence() }));
    });
    const timer = setTimeout(giveUp, timeout);
    signal?.addEventListener("abort", giveUp);
    waiting.add(start);
  });
}

/**
 * The answer's status, and its body if that is JSON.
 * @param {typeof http | typeof https} protocol @param {http.RequestOptions} options
 * @param {string | Buffer} [body] @returns {Promise<{ status: number, body?: Buffer }>}
 */
function exchange(protocol, options, body) {
  return new Promise((resolve, reject) => {
    const request = protocol.request(options, (response) => {
      const status = response.statusCode ?? 0;
      if (
        !/^application\/([a-z+-]*json|octet-stream)/i.test(response.headers["content-type"] ?? "")
      ) {
        resolve({ status });
        request.destroy();
        return;
      }
      /** @type {Buffer[]} */
      const chunks = [];
      response.on("data", (chunk) => chunks.push(chunk)).on("error", reject);
      response.on("end", () => resolve({ status, body: Buffer.concat(chunks) }));
    });
    request.on("timeout", () => request.destroy(new Silence(`no answer in ${options.timeout} ms`)));
    request.on("error", (/** @type {NodeJS.ErrnoException} */ error) => {
      // The daemon closes idle connections, which says nothing of its health.
      const stale = request.reusedSocket && ["ECONNRESET", "EPIPE"].includes(error.code ?? "");
      if (stale) resolve(exchange(protocol, options, body));
      else reject(error);
    });
    // With a string, Node would write the headers in the body's encoding.
    request.end(typeof body === "string" ? Buffer.from(body) : body);
  });
}
