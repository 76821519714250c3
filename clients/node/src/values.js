// How values travel: as payloads, as outputs, and within lines of JSON.

import { Buffer, isUtf8 } from "node:buffer";

/** @import { Duration } from "./types.js" */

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
  if (typeof value !== "object" || value === null) return value;
  // A Buffer has been through its `toJSON` by now, so look at the original.
  const lossy = asBytes(this[key]) || [Map, Set, Promise].some((kind) => value instanceof kind);
  if (lossy) throw new TypeError(`JSON has no ${this[key]?.constructor.name}`);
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

/** The function that a payload names and its input, if it is a call.
 * @param {string | Buffer} payload @returns {{ name: string, input: unknown } | undefined} */
export function fromCall(payload) {
  try {
    const { function: name, input = null, input_base64: encoded } = JSON.parse(String(payload));
    if (typeof name !== "string") return undefined;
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

/** @param {Duration} duration @returns {string} */
export function toDuration(duration) {
  // A time that has passed, as in `delay: due - now`, means at once.
  return typeof duration === "string" ? duration : `${Math.max(0, Math.ceil(duration))}ms`;
}
