// Draws a chart over time.

import { el, show } from "./dom.js";

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {...(Node | string)} children
 */
function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  element.append(...children);
  return element;
}

/**
 * The least round number that is at least `value`, and has a round half.
 * @param {number} value
 */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return ([1, 2, 4, 6, 8].find((step) => step * power >= value) ?? 10) * power;
}

/**
 * @typedef {object} Series
 * @property {string} name
 * @property {string} colour
 * @property {(number | undefined)[]} values One for each moment, with gaps.
 * @property {"area" | "limit"} [look]
 */

/** @typedef {{ at: number, refused: boolean, text: string }} Mark */

/**
 * Draws into `figure`, at its present width.
 * @param {Element} figure
 * @param {{ title: string, format: (value: number) => string, least: number, series: Series[] }} chart
 * @param {number[]} moments In milliseconds, oldest first.
 * @param {Mark[]} marks
 */
export function draw(figure, { title, format, least, series }, moments, marks) {
  const [left, right, top, bottom] = [52, Math.max(100, figure.clientWidth - 2), 10, 120];
  const end = moments.at(-1) ?? 0;
  const minutes = Math.min(5, Math.max(1, Math.ceil((end - (moments[0] ?? 0)) / 60_000)));
  const start = end - minutes * 60_000;
  const most = ceiling(Math.max(least, ...series.flatMap((s) => s.values.map((v) => v ?? 0))));
  const x = (/** @type {number} */ at) => left + (right - left) * Math.max(0, (at - start) / (end - start));
  const y = (/** @type {number} */ value) => bottom - ((bottom - top) * value) / most;

  const svg = shape("svg", { role: "img", "aria-label": `${title}, last ${minutes} min` });
  for (const value of [0, most / 2, most]) {
    svg.append(
      shape("path", { class: "grid", d: `M${left} ${y(value)}H${right}` }),
      shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    );
  }
  svg.append(
    shape("text", { x: left, y: bottom + 15 }, `${minutes} min ago`),
    shape("text", { x: right, y: bottom + 15, "text-anchor": "end" }, "now"),
  );
  for (const { colour, values, look } of series) {
    // A point after a gap starts a new stroke, which shows as a dot if nothing follows.
    const steps = values.map((value, i) => {
      if (value === undefined) return "";
      return `${values[i - 1] === undefined ? "M" : "L"}${x(moments[i])} ${y(value)}h0`;
    });
    const d = steps.join("");
    if (look === "area" && d) {
      svg.append(shape("path", { class: `area ${colour}`, d: `${d}V${bottom}H${x(moments[0])}Z` }));
    }
    svg.append(shape("path", { class: `series ${colour} ${look === "limit" ? look : ""}`, d }));
  }
  for (const { at, refused, text } of marks.filter(({ at }) => at >= start && at <= end)) {
    const line = shape("path", { class: "reload", d: `M${x(at)} ${top}V${bottom}` });
    const head = shape("circle", { cx: x(at), cy: top - 3, r: 3.5 });
    svg.append(shape("g", { class: refused ? "red" : "violet" }, shape("title", {}, text), line, head));
  }
  const legend = series.map(({ name, colour }) => el("span", colour, `● ${name}`));
  show(figure, [el("figcaption", "", el("b", "", title), ...legend), svg]);
}
