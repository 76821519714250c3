// Requests to the daemon.

/** Has the event "refused", with the reason, once the daemon no longer takes the token. */
export const access = new EventTarget();

/** The daemon's own answer that it will not do something. After any other error, it may have. */
export class Refusal extends Error {}

/**
 * @typedef {{ method?: string, signal?: AbortSignal, token?: string }} Options
 * @param {string} path
 * @param {Options} [options]
 */
export async function request(path, { method, signal, token = sessionStorage.getItem("token") ?? "" } = {}) {
  const headers = { authorization: `Bearer ${token}` };
  const response = await fetch(`v1/${path}`, { method, headers, signal, cache: "no-store" }).catch(() => {
    throw new Error("No answer from the daemon");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  if (!detail) throw new Error(`No answer from the daemon, but HTTP ${response.status} from a proxy`);
  if (response.status === 401 && token === sessionStorage.getItem("token")) {
    access.dispatchEvent(new CustomEvent("refused", { detail }));
  }
  throw new Refusal(detail);
}

/** @type {(path: string, options?: Options) => Promise<any>} */
export const json = async (path, options) => (await request(path, options)).json();

/** @type {(kind: "tasks" | "pools", name: string) => string} */
export const pathOf = (kind, name) => `${kind}/${encodeURIComponent(name)}`;

/** A query of those values that are not empty. @param {Record<string, string | undefined>} values */
export function query(values) {
  return new URLSearchParams(Object.entries(values).flatMap(([name, value]) => (value ? [[name, value]] : [])));
}
