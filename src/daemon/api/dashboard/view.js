// What the page shows. It is kept in the address and nowhere else, so a reload, the back button
// and a copied link all keep it.

import { query } from "./api.js";

export const UNFINISHED = ["scheduled", "queued", "running"];
export const UNSUCCESSFUL = ["failed", "cancelled", "dropped", "expired"];
export const NO_FILTER = { state: "", label: "", key: "", since: "", pages: "", task: "" };

/**
 * `pages` holds the cursor of each page after the first, with spaces between them.
 * @typedef {Record<"pool" | "state" | "label" | "key" | "since" | "pages" | "task", string>} View
 * @returns {View}
 */
export function view() {
  return { pool: "", ...NO_FILTER, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
}

/** The address of this view with some changes. @param {Partial<View>} changes */
export const link = (changes) => `#${query({ ...view(), ...changes })}`;

/** The address of the tasks that match something more. @param {Partial<View>} changes */
export const narrowed = (changes) => link({ state: stateOf(view()), pages: "", task: "", ...changes });

/** The address of the tasks that match this alone. @param {Partial<View>} filter */
export const only = (filter) => link({ ...NO_FILTER, ...filter });

/** @type {(changes: Partial<View>, how?: "pushState" | "replaceState") => void} */
export function go(changes, how = "pushState") {
  history[how](null, "", link(changes));
  // The browser's own event would come only after the next frame, which would show the old view.
  dispatchEvent(new HashChangeEvent("hashchange"));
}

/** A search looks in every state unless told otherwise. @param {View} view */
export const stateOf = ({ state, label, key }) => state || (label || key ? "any" : "failed");

/** The view's filter, as the API takes it. @param {View} view */
export function filterOf(view) {
  const { label, key, since } = view;
  const groups = { any: [], unfinished: UNFINISHED, unsuccessful: UNSUCCESSFUL };
  const states = new Map(Object.entries(groups)).get(stateOf(view)) ?? [stateOf(view)];
  return { state: states.join(), label, key, since };
}

/** The same in words, but for the state. @param {View} view */
export function describe({ pool, label, key, since }) {
  const parts = [`in ${pool}`, label && `with label “${label}”`, key && `with key “${key}”`, since && `from the last ${since}`];
  return parts.filter(Boolean).join(" ");
}
