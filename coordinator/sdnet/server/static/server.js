// Calls to the server.

import { randomId } from "./dom.js";

// Addresses are relative, so that the page works under a proxy's prefix. They omit user:password@, which fetch refuses.
export const url = (path) => new URL(path, location.origin + location.pathname).href;
export const pictureUrl = (key) => url(`page/gallery/${key}`);
export const uploadUrl = (picture, form) => url(`page/uploads/${picture.id}/${form}`);
export const reference = ({ id, name }) => ({ id, name }); // to an upload, as a request gives it

// The server is away or busy, so the same request may work later.
export class Unavailable extends Error {}
export class Silence extends Unavailable {}

let waiting = new AbortController();

// Reading a large model can take minutes, so calls have no time limit. They end when the server is found silent.
export function abandonCalls() {
  waiting.abort();
  waiting = new AbortController();
}

export async function ask(path, method = "GET", body = undefined, signal = waiting.signal) {
  let response, text;
  try {
    const headers = body ? { "Content-Type": "application/json" } : {};
    response = await fetch(url(path), { method, headers, body: body && JSON.stringify(body), signal });
    text = await response.text();
  } catch {
    throw new Silence("The server does not answer.");
  }
  const answer = response.headers.get("Content-Type") === "application/json" ? JSON.parse(text) : null;
  if (response.ok) return answer;
  const Kind = response.status > 500 ? Unavailable : Error;
  const error = new Kind(answer?.detail ?? `The server answered ${response.status}.`);
  error.flag = answer?.field; // the option at fault, if there is one
  error.entry = answer?.entry; // what the catalogue has that the server lacks
  throw error;
}

export const describe = (key) => ask(`page/gallery/${key}/parameters`);

// In the units of a file manager. A file is rounded up and the limit down, so that they never look the same.
function fileSize(bytes, round) {
  return bytes < 1e6 ? `${round(bytes / 1e3)} kB` : `${round(bytes / 1e5) / 10} MB`;
}

export async function upload(file) {
  const { bytes: limit } = await ask("page/uploads/limit");
  if (file.size > limit) {
    const sizes = `is ${fileSize(file.size, Math.ceil)}, and this server takes files of up to ${fileSize(limit, Math.floor)}`;
    throw new Error(`“${file.name}” ${sizes}; choose a smaller picture.`);
  }
  const data = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`“${file.name}” cannot be read; choose it again.`));
    reader.readAsDataURL(file);
  });
  return ask("page/uploads", "POST", { name: file.name, data });
}

export const ownJobs = new Set(); // The stage shows this tab's jobs in preference to other people's.
let unanswered = null;
let onQueued = () => {};

export const whenQueued = (listener) => (onQueued = listener);

// Queues the jobs and returns the server's warnings.
// A request that got no answer may still have arrived, so it is repeated under the same id and is queued only once.
export async function queue(jobs) {
  const text = JSON.stringify(jobs);
  if (unanswered?.text !== text) unanswered = { text, body: { id: randomId(), jobs } };
  const { ids, notes } = await ask("page/jobs", "POST", unanswered.body).catch((error) => {
    if (!(error instanceof Silence)) unanswered = null;
    throw error;
  });
  unanswered = null;
  for (const id of ids) ownJobs.add(id);
  onQueued();
  return notes;
}
