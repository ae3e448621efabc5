// Prompts and worker names come from other people and machines. They reach the page only through textContent.

export const $ = (selector, within = document) => within.querySelector(selector);
export const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];
export const field = (flag) => $("#form").elements.namedItem(flag);

// Rows are kept from one update to the next, so that focus and a tap in progress survive it.
export function showRows(list, template, items, keyOf, fill) {
  const old = new Map([...list.children].map((row) => [row.dataset.row, row]));
  const keys = items.map((item) => String(keyOf(item)));
  for (const [key, row] of old) if (!keys.includes(key)) row.remove();
  items.forEach((item, index) => {
    const row = old.get(keys[index]) ?? $(template).content.firstElementChild.cloneNode(true);
    row.dataset.row = keys[index];
    fill(row, item);
    if (list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
  });
}

const identities = new WeakMap();
let lastIdentity = 0;

// A key for rows whose items have none of their own.
export function identity(item) {
  if (!identities.has(item)) identities.set(item, ++lastIdentity);
  return identities.get(item);
}

// A screen reader announces a live region again whenever it is written to.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
