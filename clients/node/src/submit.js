// Submits, as the API takes them.

import { Buffer } from "node:buffer";
import { randomUUID } from "node:crypto";

import { NOT_A_CALL, asBytes, isCall, toCall, toData, toDuration, toField } from "./values.js";

/** @import { HotpoolError } from "./errors.js" */
/** @import { Duration, Options } from "./types.js" */

const DURATIONS = ["delay", "timeout", "submit_timeout"];
const HEADERS = ["content_type", "traceparent", "tracestate"];

/** An idempotency key that no other submit has. By this form, the daemon stores the keys of one
 * moment together, which is several times faster. @returns {string} */
export function newKey() {
  const seconds = ((Date.now() / 1000) >>> 0).toString(16).padStart(8, "0");
  return `hotpool~${seconds}~${randomUUID().replaceAll("-", "")}`;
}

/** @param {unknown} payload @param {Options} options
 * @returns {{ body: string | Buffer, fields: Record<string, any> }} */
function encode(payload, { function: name, idempotencyKey: _key, signal: _signal, ...options }) {
  if (typeof options.labels === "string") throw new TypeError("expected an array of labels");
  /** @type {Record<string, any>} */
  const fields = {};
  if (!name && typeof payload !== "string" && !asBytes(payload)) {
    fields.content_type = "application/json";
  }
  for (const [option, value] of Object.entries(options)) {
    const field = option.replaceAll(/[A-Z]/g, (capital) => `_${capital.toLowerCase()}`);
    if (value !== undefined && value !== null) {
      fields[field] = DURATIONS.includes(field)
        ? toDuration(/** @type {Duration} */ (value))
        : value;
    }
  }
  if (name) return { body: toCall(name, payload), fields };
  return { body: isCall(payload) ? NOT_A_CALL + toData(payload) : toData(payload), fields };
}

/** Explains why bytes that are within a limit were refused for their size.
 * @param {HotpoolError} error @param {unknown} payload @param {Options} options @returns {void} */
export function blameBase64(error, payload, options) {
  const why = "; bytes for a function go as base64, which is a third larger";
  const isBlamed = error.code === "too_large" && options.function && asBytes(payload);
  if (isBlamed && !error.message.endsWith(why)) error.message += why;
}

/** @param {string} pool @param {unknown} payload @param {Options} options @param {string} key
 * @returns {{ path: string, body: string | Buffer, headers: Record<string, string> }} */
export function submitRequest(pool, payload, options, key) {
  const { body, fields } = encode(payload, options);
  // In quotes, a key may hold any character. Node takes a header's bytes as Latin-1.
  const quoted = Buffer.from(JSON.stringify(key)).toString("latin1");
  /** @type {Record<string, string>} */
  const headers = { "idempotency-key": quoted };
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(fields)) {
    if (HEADERS.includes(name)) headers[name.replace("_", "-")] = value;
    else for (const each of [value].flat()) query.append(name === "labels" ? "label" : name, each);
  }
  const path = `/v1/pools/${encodeURIComponent(pool)}/tasks`;
  return { path: query.size ? `${path}?${query}` : path, body, headers };
}

/** One task's line in a batch.
 * @param {unknown} payload @param {Options} options @param {string} key @returns {string} */
export function batchLine(payload, options, key) {
  const { body, fields } = encode(payload, options);
  return `${JSON.stringify({ ...toField("payload", body), idempotency_key: key, ...fields })}\n`;
}
