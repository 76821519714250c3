// Filters, as the API takes them.

import { checkOptions } from "./options.js";
import { toDuration } from "./values.js";

/** @import { Filter } from "./types.js" */

const NAMES = ["state", "label", "key", "since", "until"];

/** @param {unknown} pool @returns {void} */
export function checkPool(pool) {
  if (typeof pool !== "string") throw new TypeError("expected a pool's name, and then the filter");
}

/** For a list or a count, which may name no pool and leave values undefined.
 * @param {string | null} pool @param {Filter} filter @returns {URLSearchParams} */
export function searchQuery(pool, filter) {
  checkPool(pool ?? "");
  checkOptions(filter, NAMES);
  const query = new URLSearchParams(pool === null ? {} : { pool });
  for (const [name, value] of Object.entries(filter)) {
    if (value instanceof Date) query.set(name, value.toISOString());
    else if (typeof value === "number" && ["since", "until"].includes(name))
      query.set(name, toDuration(value));
    else if (value !== undefined && value !== null) query.set(name, String(value));
  }
  return query;
}

/** For an action, which would take more tasks than was meant if a value were missing.
 * @param {Filter} filter @returns {URLSearchParams} */
export function actionQuery(filter) {
  const query = searchQuery(null, filter);
  const missing = Object.keys(filter).find((name) => !query.has(name));
  if (missing)
    throw new TypeError(
      `${missing} has no value; leave it out to choose tasks whatever their ${missing}`,
    );
  return query;
}
