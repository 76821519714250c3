// Signing in and out. The token is kept for this tab alone.

import { access, json } from "./api.js";
import { $, note, show } from "./dom.js";
import { cause } from "./format.js";

const field = /** @type {HTMLInputElement} */ ($("token"));

/** Has the event "change" when somebody signs in or out. */
export const session = new EventTarget();

export const isSignedIn = () => sessionStorage.getItem("token") !== null;

/** Whether the token may cancel and retry. */
export const mayOperate = () => sessionStorage.getItem("operate") === "true";

/** @param {string} [why] */
function signOut(why) {
  sessionStorage.clear();
  show($("sign-in-note"), [why && note("red", "Not signed in", why)]);
  session.dispatchEvent(new Event("change"));
}

/** @param {string} text */
const codeIn = (text) => text.match(/#code=([^&\s]+)/)?.[1];

/** @param {string} text A token, or a link from `hotpool dashboard`. */
async function signIn(text) {
  signOut();
  show($("sign-in-note"), ["Signing in…"]);
  try {
    const [code, signal] = [codeIn(text), AbortSignal.timeout(30_000)];
    const granted = code && (await json("session", { method: "POST", token: decodeURIComponent(code), signal }));
    const token = granted ? granted.token : text.replace(/[^!-~]/g, "");
    const { allow } = await json("caller", { token, signal });
    if (!allow.includes("read")) throw new Error("This token may not read the pools.");
    sessionStorage.setItem("token", token);
    sessionStorage.setItem("operate", `${allow.includes("operate")}`);
    session.dispatchEvent(new Event("change"));
  } catch (error) {
    if (!isSignedIn()) signOut(cause(error));
  }
}

/** Signs in with the code in the address, if there is one, and takes it out of the address. */
export function followLink() {
  const link = location.hash;
  if (!codeIn(link)) return;
  history.replaceState(null, "", location.pathname);
  void signIn(link);
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  void signIn(field.value);
  field.value = "";
};
$("sign-out").onclick = () => signOut();
access.addEventListener("refused", (event) => signOut(/** @type {CustomEvent} */ (event).detail));
