// How values travel: as payloads, as outputs, and within lines of JSON.

import { Buffer, isUtf8 } from "node:buffer";

/** @import { Duration } from "./types.js" */

/** Put before JSON that only looks like a call, it sends that to a worker's default function. */
export const NOT_A_CALL = " ";

const CALL_FIELDS = new Set(["function", "input", "input_base64"]);
/** @type {Record<string, number>} */
const UNITS = { ms: 1, s: 1000, m: 60_000, h: 3_600_000, d: 86_400_000 };

/** @param {unknown} value @returns {Buffer | undefined} */
export function asBytes(value) {
  if (ArrayBuffer.isView(value))
    return Buffer.from(value.buffer, value.byteOffset, value.byteLength);
  return value instanceof ArrayBuffer ? Buffer.from(value) : undefined;
}

/**
 * Refuses what `JSON.stringify` would silently turn into something else.
 * @this {Record<string, unknown>} @param {string} key @param {unknown} value @returns {unknown}
 */
function refuseLossy(key, value) {
  if (typeof value === "number" && !Number.isFinite(value))
    throw new TypeError(`JSON has no ${value}`);
  if (typeof value === "function" || typeof value === "symbol")
    throw new TypeError(`JSON has no ${typeof value}`);
  if (typeof value !== "object" || value === null) return value;
  // A Buffer has been through its `toJSON` by now, so look at the original.
  const isSequence = Symbol.iterator in value || Symbol.asyncIterator in value;
  if (asBytes(this[key]) || value instanceof Promise || (isSequence && !Array.isArray(value))) {
    throw new TypeError(`JSON has no ${this[key]?.constructor?.name || "generator"}`);
  }
  return value;
}

/** @param {unknown} value @returns {string} */
export function toJson(value) {
  return JSON.stringify(value, refuseLossy) ?? "null";
}

/** Text and bytes as they are, and any other value as JSON.
 * @param {unknown} value @returns {string | Buffer} */
export function toData(value) {
  return typeof value === "string" ? value : (asBytes(value) ?? toJson(value));
}

/** The payload that calls a worker's function.
 * @param {string} name @param {unknown} value @returns {string} */
export function toCall(name, value) {
  const bytes = asBytes(value);
  const input = bytes ? `"input_base64":"${bytes.toString("base64")}"` : `"input":${toJson(value)}`;
  return `{"function":${JSON.stringify(name)},${input}}`;
}

/** Whether a JSON value names a function, and has nothing else but its input.
 * @param {any} value @returns {boolean} */
export function isCall(value) {
  if (typeof value?.function !== "string") return false;
  return Object.keys(value).every((field) => CALL_FIELDS.has(field));
}

/** The function that a payload names and its input, if it is a call.
 * @param {string | Buffer} payload @returns {{ name: string, input: unknown } | undefined} */
export function fromCall(payload) {
  try {
    // Bytes that are not UTF-8 are not JSON either.
    const call = typeof payload === "string" && JSON.parse(payload);
    if (!isCall(call)) return undefined;
    const { function: name, input = null, input_base64: encoded } = call;
    return { name, input: typeof encoded === "string" ? Buffer.from(encoded, "base64") : input };
  } catch {
    return undefined;
  }
}

/** `{ name: text }`, or `{ name_base64 }` for bytes that are not UTF-8.
 * @param {string} name @param {string | Buffer} data @returns {Record<string, string>} */
export function toField(name, data) {
  if (typeof data === "string") return { [name]: wellFormed(data) };
  return isUtf8(data)
    ? { [name]: data.toString() }
    : { [`${name}_base64`]: data.toString("base64") };
}

/** @param {string} name @param {Record<string, any>} line @returns {string | Buffer} */
export function fromField(name, line) {
  return line[name] ?? Buffer.from(line[`${name}_base64`] ?? "", "base64");
}

/** Replaces each half of a surrogate pair that stands alone, since UTF-8 has no such thing.
 * @param {string} text @returns {string} */
export function wellFormed(text) {
  return text.replaceAll(/\p{Surrogate}/gu, "\uFFFD");
}

/** Text that is no duration counts as 0, and is the daemon's to refuse.
 * @param {Duration} duration @returns {number} */
export function toMilliseconds(duration) {
  if (typeof duration !== "string") return duration > 0 ? duration : 0;
  const parts = [...duration.matchAll(/(\d+(?:\.\d+)?)\s*(ms|[smhd])/g)];
  return parts.reduce((sum, [, number, unit]) => sum + Number(number) * UNITS[unit], 0);
}

/** @param {Duration} duration @returns {string} */
export function toDuration(duration) {
  // A time that has passed, as in `delay: due - now`, means at once.
  return typeof duration === "string" ? duration : `${Math.max(0, Math.ceil(duration))}ms`;
}
