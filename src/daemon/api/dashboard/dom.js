// Makes elements, and brings the page up to date in place.

import { plain, spelled } from "./format.js";

/** @typedef {Node | string | false | null | undefined} Child */

export const $ = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * An element. Strings become text nodes, so nothing from a task is ever read as markup.
 * @param {string} tag
 * @param {string | Record<string, string>} attributes A string is the class.
 * @param {...Child} children
 */
export function el(tag, attributes, ...children) {
  const element = document.createElement(tag);
  const all = typeof attributes === "string" ? { class: attributes } : attributes;
  for (const [name, value] of Object.entries(all)) element.setAttribute(name, value);
  element.append(...nodes(children));
  return element;
}

/** @param {Child[]} children */
function nodes(children) {
  return children.flatMap((child) => {
    if (!child) return [];
    return typeof child === "string" ? new Text(spelled(child)) : child;
  });
}

/**
 * A message. A long one is folded under its first line.
 * @param {string} colour
 * @param {string} title
 * @param {string} text
 * @param {Child} [more]
 */
export function note(colour, title, text, more) {
  const [whole, heading] = [plain(text).trim(), el("b", "", title)];
  const first = whole.split("\n", 1)[0].slice(0, 300);
  if (first === whole) return el("p", `note ${colour}`, heading, " ", el("span", "", whole, more && " ", more));
  const summary = el("summary", "", heading, " ", el("span", "", `${first} …`));
  return el("details", { class: `note ${colour}`, "data-key": title }, summary, el("pre", "", whole));
}

/**
 * Gives `parent` these children, but keeps each node that it has for one of them, so that the
 * focus, a selection, a click or an opened detail outlives the refresh. A child is known by its
 * `data-key`, or else by its place.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function show(parent, children) {
  /** @type {(node: Node, place: number) => string} */
  const keyOf = (node, place) => `${node.nodeName} ${(node instanceof Element && node.getAttribute("data-key")) || place}`;
  const old = new Map(Array.from(parent.childNodes, (node, place) => [keyOf(node, place), node]));
  const wanted = nodes(children).map((fresh, place) => {
    const kept = old.get(keyOf(fresh, place));
    old.delete(keyOf(fresh, place));
    return kept ? update(kept, fresh) : fresh;
  });
  for (const node of Array.from(parent.childNodes)) if (!wanted.includes(node)) node.remove();
  wanted.forEach((node, place) => {
    if (parent.childNodes[place] !== node) parent.insertBefore(node, parent.childNodes[place] ?? null);
  });
}

/** @type {(kept: Node, fresh: Node) => Node} */
function update(kept, fresh) {
  if (kept === fresh || kept.isEqualNode(fresh)) return kept;
  if (!(kept instanceof Element && fresh instanceof Element)) {
    kept.nodeValue = fresh.nodeValue;
    return kept;
  }
  for (const name of kept.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) kept.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) kept.setAttribute(name, value);
  show(kept, Array.from(fresh.childNodes));
  return kept;
}
