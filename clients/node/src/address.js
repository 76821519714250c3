// Where the daemon is.

import { Buffer } from "node:buffer";
import { execFile } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import process from "node:process";
import { promisify } from "node:util";

import { Unavailable, messageOf, refusal } from "./errors.js";

/** @import { RequestOptions } from "node:https" */

/**
 * @typedef {object} Location
 * @property {string} [url] The daemon's TCP address, such as "http://127.0.0.1:8640".
 * @property {string} [socket] The path of its socket.
 * @property {string} [config] The path of its pool.toml.
 * @property {string} [token] For `url`.
 * @property {string} [tokenFile] For `url`. It is read for each request, so it may be replaced.
 * @property {string} [caFile] For an https `url`: PEM certificates to trust, in place of Node's.
 */

/** How to reach the daemon once. `release` is called when the request is over.
 * @typedef {RequestOptions & { release?: () => void }} Route */

// The longest path that fits in the address of a Unix socket.
const MAX_PATH = 107;
// Linux's flag for a descriptor that only names a file, and needs no right to read it.
const O_PATH = 0o10000000;
const EXIT_DENIED = 77;

export class Tcp {
  #url;
  #token;
  #tokenFile;
  #ca;

  /** @param {string} text @param {Location} location */
  constructor(text, { token, tokenFile, caFile = process.env.HOTPOOL_CA_FILE }) {
    const full = text.includes("://") ? text : `http://${text}`;
    if (!/^https?:/.test(full) || !URL.canParse(full)) {
      throw new TypeError("the url must be like http://HOST:PORT");
    }
    this.#url = new URL(full);
    this.#token = token || process.env.HOTPOOL_TOKEN || "";
    this.#tokenFile = token ? undefined : tokenFile || process.env.HOTPOOL_TOKEN_FILE;
    this.name = this.#url.host;
    this.secure = this.#url.protocol === "https:";
    this.#ca = this.secure && caFile ? readCertificates(caFile) : undefined;
  }

  /** @param {string} target @returns {Promise<Route>} */
  async route(target) {
    let token;
    try {
      token = (this.#tokenFile ? fs.readFileSync(this.#tokenFile, "utf8") : this.#token).trim();
    } catch (error) {
      throw refusal("unauthorized", `cannot read the token: ${messageOf(error)}`);
    }
    if (!/^\P{Cc}+$/u.test(token)) {
      const remedy = "give token or tokenFile, or set HOTPOOL_TOKEN";
      throw refusal("unauthorized", `a url needs a token of one line: ${remedy}`);
    }
    const { hostname, port, pathname } = this.#url;
    return {
      host: hostname.replace(/^\[(.*)]$/, "$1"),
      port: port || undefined,
      ca: this.#ca,
      path: pathname.replace(/\/+$/, "") + target,
      headers: { authorization: `Bearer ${Buffer.from(token).toString("latin1")}` },
    };
  }

  lost() {}
}

/** Node would silently trust nothing if the file held something else.
 * @param {string} file @returns {string} */
function readCertificates(file) {
  const text = fs.readFileSync(file, "utf8");
  if (text.includes("-----BEGIN CERTIFICATE-----")) return text;
  throw new TypeError(`${file} holds no PEM certificate`);
}

export class Unix {
  secure = false;
  #named;
  #config;
  /** @type {Promise<string> | undefined} */
  #found;
  #nextSearch = 0;

  /** @param {string | undefined} socket @param {string | undefined} config */
  constructor(socket, config) {
    this.name = this.#named = socket ? path.resolve(socket) : "";
    this.#config = config;
  }

  /** @param {string} target @returns {Promise<Route>} */
  async route(target) {
    const socketPath = (this.name = this.#named || (await (this.#found ??= this.#search())));
    if (Buffer.byteLength(socketPath) <= MAX_PATH) return { socketPath, path: target };
    const folder = fs.openSync(path.dirname(socketPath), O_PATH);
    const short = `/proc/self/fd/${folder}/${path.basename(socketPath)}`;
    return { socketPath: short, path: target, release: () => fs.closeSync(folder) };
  }

  /** The next daemon may have another state_dir. */
  lost() {
    if (performance.now() > this.#nextSearch) this.#found = undefined;
  }

  /** Asks the command line, which knows every place where a daemon may be.
   * @returns {Promise<string>} */
  async #search() {
    this.#nextSearch = performance.now() + 500;
    // The caller has chosen a socket, whatever these say.
    const env = { ...process.env, HOTPOOL_URL: undefined, HOTPOOL_SOCKET: undefined };
    const args = this.#config ? ["socket", `--config=${this.#config}`] : ["socket"];
    try {
      return (await promisify(execFile)("hotpool", args, { env })).stdout.replace(/\n$/, "");
    } catch (/** @type {any} */ error) {
      if (error.code === "ENOENT") {
        return path.resolve(path.dirname(this.#config ?? "pool.toml"), ".hotpool/hotpool.sock");
      }
      const detail = error.stderr?.trim() || messageOf(error);
      throw error.code === EXIT_DENIED ? refusal("forbidden", detail) : new Unavailable(detail);
    }
  }
}

/** Any option comes before every variable. @param {Location} location @returns {Tcp | Unix} */
export function choose(location) {
  let { url, socket, config } = location;
  if (!(url || socket || config)) {
    ({ HOTPOOL_URL: url, HOTPOOL_SOCKET: socket, HOTPOOL_CONFIG: config } = process.env);
  }
  if (!(url || socket || config)) socket = process.env.HOTPOOL_DAEMON_SOCKET;
  return url ? new Tcp(url, location) : new Unix(socket, config);
}
