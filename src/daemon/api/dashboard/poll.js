// Keeps a part of the page fresh, and says so whenever it is not.

import { show } from "./dom.js";
import { cause, clock } from "./format.js";
import { steadily } from "./steady.js";

/** In milliseconds: the pause between two requests, and when one is late or given up. */
const [PAUSE, LATE, LOST] = [1000, 2500, 30_000];

const wake = new EventTarget();
let changedAt = 0;

/** Has every part ask again at once, and drop an answer that may be from before now. */
export function refresh() {
  changedAt = performance.now();
  wake.dispatchEvent(new Event("wake"));
}

/** Returns after so many milliseconds, if any, or at a refresh. @param {number} [limit] */
function rest(limit) {
  return new Promise((resolve) => {
    const signal = limit === undefined ? undefined : AbortSignal.timeout(limit);
    signal?.addEventListener("abort", resolve);
    wake.addEventListener("wake", resolve, { once: true, signal });
  });
}

/**
 * Asks and draws until `ended`, after which it draws nothing. One request is under way at a time,
 * so answers cannot overtake each other, and a slow link is not flooded.
 * @template T
 * @param {AbortSignal} ended
 * @param {HTMLElement} warning Has text while what is drawn is not fresh, which dims that.
 * @param {(signal: AbortSignal) => Promise<T>} ask
 * @param {(answer: T) => void} draw
 */
export async function poll(ended, warning, ask, draw) {
  let drawnAt = 0;
  const warn = (/** @type {string} */ why) => {
    const text = drawnAt ? `${why}. This is how it was at ${clock(drawnAt)}.` : `${why}.`;
    if (!ended.aborted) steadily(() => show(warning, [text]));
  };
  show(warning, []);
  while (!ended.aborted) {
    const began = performance.now();
    const late = setTimeout(warn, LATE, "No answer from the daemon yet");
    try {
      const answer = await ask(AbortSignal.any([ended, AbortSignal.timeout(LOST)]));
      if (ended.aborted || began < changedAt) continue;
      drawnAt = Date.now();
      steadily(() => {
        show(warning, []);
        draw(answer);
      });
    } catch (error) {
      warn(cause(error));
    } finally {
      clearTimeout(late);
    }
    await rest(PAUSE);
    if (document.hidden) {
      warn("Catching up");
      await rest();
    }
  }
}

document.addEventListener("visibilitychange", refresh);
