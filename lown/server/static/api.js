// Calls to the server, with errors in words that a visitor can act on.

import { byId } from "./page.js";

/** The call may work once the visitor has typed the API key. */
export class KeyError extends Error {}

/** The call may work once the server has room. */
export class BusyError extends Error {}

/** The fault is in what was sent, so sending it again cannot help. */
export class InputError extends Error {}

export async function call(path, options = {}) {
  const key = byId("key").value.trim();
  if (/[^!-~]/.test(key)) {
    throw new KeyError("An API key has only ASCII characters, and no spaces.");
  }
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;

  let reply;
  try {
    reply = await fetch(path, { ...options, headers });
  } catch {
    throw new Error("The server cannot be reached. Is it still running?");
  }
  if (reply.ok) return reply;
  if (reply.status === 401) {
    byId("key-field").hidden = false;
    byId("key").focus();
    if (!key) throw new KeyError("Enter the API key first.");
    throw new KeyError("The server did not accept that API key.");
  }
  const body = await reply.json().catch(() => null); // a proxy's error is not JSON
  const message = body?.error?.message ?? `The server answered with status ${reply.status}.`;
  if (reply.status === 429) throw new BusyError(message);
  if (reply.status === 400 || reply.status === 413) throw new InputError(message);
  throw new Error(message);
}

/** Returns the model's name, each panel's settings, and the limit on a file. */
export async function serverSettings() {
  return (await call("v1/playground")).json();
}

/** Yields the chunks of a streamed reply. */
export async function* chunksOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
