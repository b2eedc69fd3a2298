// Calls to the proxy. The key only ever travels in a header.

const STORED = "llama-dealer.key";
const TIMEOUT_MS = 8000;

/** The proxy's error, or with status 0 no answer at all. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const storedKey = () => withStorage(() => sessionStorage.getItem(STORED) ?? localStorage.getItem(STORED));
let key = storedKey();
addEventListener("storage", () => (key = storedKey())); // another tab has remembered or forgotten it

export const hasKey = () => Boolean(key);

export function setKey(value, remember = false) {
  key = value;
  withStorage(() => {
    sessionStorage.removeItem(STORED);
    localStorage.removeItem(STORED);
    if (value) (remember ? localStorage : sessionStorage).setItem(STORED, value);
  });
}

export async function read(name, query = {}) {
  return (await send(`api/${name}?${new URLSearchParams(query)}`)).json();
}

/** Resolves to true once the proxy has taken the action on. Its progress shows in the status. */
export async function act(name, body) {
  const headers = { "Content-Type": "application/json" };
  const response = await send(`api/${name}`, { method: "POST", body: JSON.stringify(body) }, headers);
  await response.body.cancel();
  return true;
}

async function send(url, options = {}, headers = {}) {
  const sentKey = key;
  // A header's characters are sent as single bytes, and the proxy compares UTF-8.
  const keyHeader = key && { "X-Api-Key": String.fromCharCode(...new TextEncoder().encode(key)) };
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(url, { ...options, headers: { ...headers, ...keyHeader }, signal }).catch(() => {
    throw new Refusal(0, "The proxy does not answer");
  });
  if (response.status === 401 && key !== sentKey) return send(url, options, headers); // one was entered meanwhile
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `the answer was ${response.status}`);
}

/** A browser may be set to forbid storage. The key then lasts until the page is left. */
function withStorage(use) {
  try {
    return use();
  } catch {
    return null;
  }
}
