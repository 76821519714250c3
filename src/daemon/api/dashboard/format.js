// Figures and other people's text, as the page words them.

const whole = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** A count, which is never rounded. @param {number} value */
export const count = (value) => whole.format(value);

/** A measurement, to three figures. @param {number} value */
export const about = (value) => compact.format(Math.round(value * 10) / 10);

/** @type {(value: number, noun: string) => string} */
export const many = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** Those of the counts that are not 0, each with its word. @param {Record<string, number>} counts */
export function tally(counts) {
  return Object.entries(counts).flatMap(([word, value]) => (value ? `${count(value)} ${word}` : []));
}

/** @param {number | undefined} seconds */
export function time(seconds) {
  if (seconds === undefined) return "–";
  if (seconds === 0) return "0";
  if (seconds < 0.001) return `${about(Math.round(seconds * 1e6))} µs`;
  if (seconds < 1) return `${about(seconds * 1000)} ms`;
  if (seconds < 120) return `${about(seconds)} s`;
  return seconds < 7200 ? `${about(seconds / 60)} min` : `${about(seconds / 3600)} h`;
}

/** @param {string | number} at */
export function clock(at) {
  const date = new Date(at);
  const today = date.toDateString() === new Date().toDateString();
  return today ? date.toLocaleTimeString() : date.toLocaleString();
}

/** @param {import("./types.js").Task} task */
export function progress({ progress: { fraction, message } = {} }) {
  return `${fraction === undefined ? "" : `${Math.floor(100 * fraction)}%`} ${message ?? ""}`.trim();
}

/** Spells out the characters that would be invisible, or reorder their neighbours. @param {string} text */
export function spelled(text) {
  const escape = (/** @type {string} */ character) => `\\u{${character.charCodeAt(0).toString(16)}}`;
  return text.replace(/(?![\n\t])[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, escape);
}

/** What a program wrote for a terminal, without its colours. @param {string} text */
export function plain(text) {
  // oxlint-disable-next-line no-control-regex
  return text.replace(/\x1b\[[\d;:]*[mK]/g, "").replace(/\r\n?/g, "\n");
}

/** @param {unknown} error */
export const cause = (error) => (error instanceof Error ? error.message : `${error}`);
