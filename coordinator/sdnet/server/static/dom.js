// Helpers for the document: rows and text, the focus, dialogs, and files that are chosen, dropped or pasted.
// Prompts and worker names come from other people and machines, so they reach the page only through textContent.

import { guardClicks } from "./clicks.js";

export const $ = (selector, within = document) => within.querySelector(selector);
export const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];
export const field = (flag) => $("#form").elements.namedItem(flag);

// If `change` removes or hides the element that has the focus, the first of `heirs` that is shown gets it.
export function keepingFocus(change, heirs) {
  const focused = document.activeElement;
  const isShown = (element) => element?.getClientRects().length > 0;
  change();
  if (document.activeElement === focused && isShown(focused)) return;
  if (document.activeElement !== focused && document.activeElement !== document.body) return;
  [focused, ...heirs()].find(isShown)?.focus({ preventScroll: true });
}

// Rows are kept from one update to the next, so that focus and a tap in progress survive it.
// In a list with `data-last-focus`, a row that goes leaves the focus to its neighbour, and the last row to that element.
export function showRows(list, template, items, keyOf, fill) {
  const update = () => updateRows(list, template, items, keyOf, fill);
  const { lastFocus } = list.dataset;
  if (!lastFocus || !list.contains(document.activeElement)) return update();
  const rows = [...list.children];
  const at = rows.findIndex((row) => row.contains(document.activeElement));
  const neighbours = [...rows.slice(at + 1), ...rows.slice(0, at).reverse()];
  keepingFocus(update, () => [...neighbours.map((row) => $("button", row)), $(lastFocus)]);
}

function updateRows(list, template, items, keyOf, fill) {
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

// Returns a key for a row whose item has no id of its own.
export function identity(item) {
  if (!identities.has(item)) identities.set(item, ++lastIdentity);
  return identities.get(item);
}

// A screen reader announces a live region again whenever it is written to.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const randomId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function byteSize(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(1)} GiB`;
  return bytes >= 2 ** 20 || !bytes ? `${Math.round(bytes / 2 ** 20)} MiB` : `${Math.ceil(bytes / 2 ** 10)} KiB`;
}

export function setUpClicks() {
  guardClicks();
  for (const dialog of $$("dialog")) {
    for (const button of $$("[data-close]", dialog)) button.onclick = () => dialog.close();
    // This listens for the press, because a stroke or a selection that ends outside also fires a click there.
    dialog.addEventListener("mousedown", ({ target, detail, clientX: x, clientY: y }) => {
      const { left, right, top, bottom } = dialog.getBoundingClientRect();
      if (target === dialog && detail === 1 && (x < left || x > right || y < top || y > bottom)) dialog.close();
    });
  }
}

export function chooseFiles(multiple, take) {
  const chooser = Object.assign($("#chooser"), { multiple, value: "" });
  chooser.onchange = () => chooser.files.length && take([...chooser.files]);
  chooser.click();
}

// `destination` gives the place for files that are dropped on an element, or pasted while it has the focus.
// `take` gets the files and that place.
export function acceptFiles(destination, take) {
  const unmark = () => $$(".dropping").forEach((element) => element.classList.remove("dropping"));
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the page for the file
    unmark();
    const place = destination(event.target);
    (place.closest("details:not([open])") ?? place).classList.add("dropping");
  });
  document.addEventListener("dragleave", unmark);
  document.addEventListener("drop", (event) => {
    unmark();
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    take([...event.dataTransfer.files], destination(event.target));
  });
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs copy a picture of the text along with the text.
    const typing = document.activeElement.matches("input, textarea") && types.includes("text/plain");
    if (!files.length || typing) return;
    event.preventDefault();
    take([...files], destination(document.activeElement));
  });
}
