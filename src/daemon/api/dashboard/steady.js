// Keeps a refresh from changing what the user is aiming at.
//
// 1. A list under the pointer keeps its rows and their order, and its place on the screen.
// 2. A button that has just taken another's place ignores a click, which was meant for that other.
//    This covers a finger, which is not seen coming.
// 3. The focus stays where it is or, if its row has gone, moves to the link of the row now there.

import { show } from "./dom.js";

/** How long a person needs to see that a button has changed, in milliseconds. */
const REACTION = 700;
/** How long a list holds still after a touch. */
const AFTER_TOUCH = 2000;

/** The list under the pointer, and until when. @type {{ list: HTMLElement, until: number } | undefined} */
let held;
/** When each button last took another's place. @type {WeakMap<Element, number>} */
const arrivals = new WeakMap();

const heldList = () => (held && performance.now() < held.until ? held.list : undefined);

/** @param {HTMLElement} list */
export function holdUnderPointer(list) {
  list.onpointerenter = () => (held = { list, until: Infinity });
  list.onpointerleave = ({ pointerType }) => {
    held = { list, until: performance.now() + (pointerType === "touch" ? AFTER_TOUCH : 0) };
  };
}

/**
 * Shows rows, each with a `data-key`. While the list is held, a row that has left it is marked as
 * gone. Says whether that held anything back.
 * @param {HTMLElement} list
 * @param {HTMLElement[]} rows
 */
export function showRows(list, rows) {
  const old = /** @type {HTMLElement[]} */ (Array.from(list.children));
  if (heldList() !== list || !old.length) {
    show(list, rows);
    return false;
  }
  const same = old.map((row) => {
    const fresh = rows.find(({ dataset }) => dataset.key === row.dataset.key);
    row.classList.toggle("gone", !fresh);
    return fresh ?? row;
  });
  show(list, same);
  return rows.length !== same.length || rows.some((row, place) => row !== same[place]);
}

/** Whether the user has had time to see that this button is where it is. @param {Element} button */
export const isSettled = (button) => performance.now() - (arrivals.get(button) ?? -REACTION) >= REACTION;

function buttons() {
  return Array.from(document.querySelectorAll("button"), (button) => {
    return { button, meaning: `${button.dataset.action} ${button.value}`, box: button.getBoundingClientRect() };
  });
}

/** @type {(a: DOMRect, b: DOMRect) => boolean} */
const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;

/** Makes a change to the page that the user did not ask for. @param {() => void} change */
export function steadily(change) {
  const [before, list, focused] = [buttons(), heldList(), document.activeElement];
  const top = list?.getBoundingClientRect().top ?? 0;
  const row = focused?.closest("li");
  const [rows, place] = [row?.parentElement, row ? Array.from(row.parentElement?.children ?? []).indexOf(row) : 0];
  change();
  if (list) scrollBy(0, list.getBoundingClientRect().top - top);

  for (const { button, meaning, box } of buttons()) {
    const there = before.filter((old) => overlap(old.box, box));
    const hasStayed = there.some((old) => old.meaning === meaning && Math.abs(old.box.top - box.top) < 2);
    if (!hasStayed && there.some((old) => old.meaning !== meaning)) arrivals.set(button, performance.now());
  }
  if (focused instanceof HTMLElement && focused !== document.activeElement) {
    const neighbour = (rows?.children[place] ?? rows?.lastElementChild)?.querySelector("a");
    const heir = focused.checkVisibility() ? focused : (neighbour ?? (rows ?? focused).closest("section, dialog"));
    if (heir instanceof HTMLElement) heir.focus({ preventScroll: true });
  }
}
