// Prompts and worker names come from other people and machines. They reach the page only through textContent.

export const $ = (selector, within = document) => within.querySelector(selector);

// Relative, so that the page works under a proxy's prefix; and without any user:password@, which fetch refuses.
export const url = (path) => new URL(path, location.origin + location.pathname).href;

export async function ask(path, method = "GET", body = undefined) {
  const response = await fetch(url(path), {
    method,
    headers: body ? { "Content-Type": "application/json" } : {},
    body: body && JSON.stringify(body),
  }).catch(() => {
    throw new Error("The server does not answer.");
  });
  const answer = await response.json().catch(() => null);
  if (!response.ok) throw new Error(answer?.detail ?? `The server answered ${response.status}.`);
  return answer;
}

export function showProblem(error) {
  const problem = $("#problem");
  problem.textContent = error?.message ?? "";
  problem.hidden = !error;
  if (error) problem.scrollIntoView({ block: "nearest" });
}

// Rows are kept from one update to the next, so that focus and a tap in progress survive it.
export function showRows(list, template, items, keyOf, fill) {
  const old = new Map([...list.children].map((row) => [row.dataset.key, row]));
  const keys = items.map((item) => String(keyOf(item)));
  for (const [key, row] of old) if (!keys.includes(key)) row.remove();
  items.forEach((item, index) => {
    const row = old.get(keys[index]) ?? $(template).content.firstElementChild.cloneNode(true);
    row.dataset.key = keys[index];
    fill(row, item);
    if (list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
  });
}

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
