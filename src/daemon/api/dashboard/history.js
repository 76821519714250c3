// The chosen pool's last five minutes, as charts.

import { json, pathOf } from "./api.js";
import { draw } from "./chart.js";
import { $, el, show } from "./dom.js";
import { about, time } from "./format.js";
import { poll } from "./poll.js";

/** @import { Point, Reload } from "./types.js" */

const POINTS = 300;

/** @param {Point[]} points */
function chartsOf(points) {
  /** @type {(name: string, colour: string, value: (p: Point) => number | undefined, look?: "area" | "limit") => import("./chart.js").Series} */
  const line = (name, colour, value, look) => ({ name, colour, look, values: points.map(value) });
  const workers = [line("running", "blue", (p) => p.running, "area"), line("limit", "grey", (p) => p.limit, "limit")];
  const rates = [
    line("accepted", "blue", (p) => p.recent.accepted_per_second),
    line("ended", "green", (p) => p.recent.ended_per_second),
  ];
  const trouble = [
    line("failed", "orange", (p) => p.recent.failed_per_second),
    line("refused", "red", (p) => p.recent.rejected_per_second, "area"),
  ];
  const times = (/** @type {"wait" | "run"} */ which) => [
    line("p50", "blue", (p) => p.recent[which]?.p50_seconds),
    line("p99", "orange", (p) => p.recent[which]?.p99_seconds),
  ];
  return [
    { title: "Workers", format: about, least: 2, series: workers },
    { title: "Queue", format: about, least: 2, series: [line("queued", "orange", (p) => p.queued, "area")] },
    { title: "Errors/s", format: about, least: 2, series: trouble },
    { title: "Tasks/s", format: about, least: 2, series: rates },
    { title: "Wait", format: time, least: 0.001, series: times("wait") },
    { title: "Run time", format: time, least: 0.001, series: times("run") },
  ];
}

/** @type {(pool: string, reloads: () => Reload[], ended: AbortSignal) => void} */
export function watchHistory(pool, reloads, ended) {
  let [points, askedAt] = [/** @type {Point[]} */ ([]), 0];
  // All the points would fill a slow link, so it asks only for those that it may lack.
  const ask = async (/** @type {AbortSignal} */ signal) => {
    const now = Date.now();
    const last = Math.min(POINTS, Math.ceil(Math.abs(now - askedAt) / 1000) + 3);
    const fresh = /** @type {Point[]} */ ((await json(`${pathOf("pools", pool)}/history?last=${last}`, { signal })).points);
    [points, askedAt] = [[...points.filter(({ at }) => at < fresh[0]?.at), ...fresh].slice(-POINTS), now];
  };
  const showPoints = () => {
    const marks = reloads().flatMap(({ at, error, changes }) => {
      const text = error ?? changes.find((change) => change.pool === pool)?.summary;
      return text ? [{ at: Date.parse(at), refused: error !== null, text }] : [];
    });
    const moments = points.map((point) => Date.parse(point.at));
    chartsOf(points).forEach((chart, i) => draw($("charts").children[i], chart, moments, marks));
  };
  // The empty figures have their full height, so that nothing moves when the charts come.
  show($("charts"), chartsOf([]).map(() => el("figure", "")));
  void poll(ended, $("charts-stale"), ask, showPoints);
}
