// The fields that take numbers. They are text fields, because a browser drops the comma of 7,5 from a number field.
// `inputmode` says whether a field takes whole numbers or decimals, and `data-min` and `data-max` give its range.

import { $, $$ } from "./dom.js";

const WHOLE = /^[+-]?\d+$/;
const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const GROUPED = /^[+-]?\d{1,3}([,. ']\d{3})+$/;
const FINE_RANGE = 10; // up to this, an arrow key changes a decimal by a tenth

const isWhole = (field) => field.inputMode === "numeric";

// Returns a field's text as the server takes it. A comma in a whole number stays, so that it is refused.
export function valueOf(field) {
  if (!field.inputMode) return field.value;
  const text = field.value.normalize("NFKC").replace("−", "-").trim();
  return isWhole(field) ? text : text.replace(",", ".");
}

// Commas separate a list's numbers, unless something else does, as in "6,5; 7" or "6,5, 7".
export function decimalList(text) {
  const entries = text.split(/;|,\s/).map((entry) => entry.trim());
  if (entries.length === 1 || entries.some((entry) => /,\d+,/.test(entry))) return text;
  return entries.map(withDecimalPoints).join(", ");
}

export const withDecimalPoints = (text) => text.replace(/(\d),(?=\d)/g, "$1.");

// Returns what is wrong with a field's number, if anything is. The server checks those that have no range here.
export function faultOf(field) {
  const text = valueOf(field);
  const { min, max } = field.dataset;
  if (!text || !min) return "";
  const isNumber = (isWhole(field) ? WHOLE : DECIMAL).test(text);
  if (isNumber && Number(text) >= min && Number(text) <= (max ?? Infinity)) return "";
  const label = field.labels[0].firstChild.textContent.split(/[,(]/)[0].trim();
  if (isWhole(field) && GROUPED.test(text)) {
    return `${label} must be a whole number with no separator, such as ${text.replace(/[,. ']/g, "")}.`;
  }
  const range = max ? `from ${min} to ${max}` : `of at least ${min}`;
  return `${label} must be a ${isWhole(field) ? "whole number" : "number"} ${range}, not ${field.value.trim()}.`;
}

function enter(field, text) {
  field.value = text;
  field.dispatchEvent(new Event("input", { bubbles: true }));
}

// A blank field counts from its default.
function stepByArrow(event) {
  const field = event.target;
  const direction = { ArrowUp: 1, ArrowDown: -1 }[event.key];
  const { min, max = Infinity } = field.dataset;
  if (!direction || !min) return;
  event.preventDefault();
  const step = !isWhole(field) && max <= FINE_RANGE ? 0.1 : 1;
  const next = Number(valueOf(field) || Number(field.placeholder) || 0) + direction * step;
  if (!Number.isNaN(next)) enter(field, Number(Math.min(Math.max(next, min), max).toFixed(8)));
}

// A phone's number pad may have no minus, so a field that takes negative numbers has a button for it.
function changeSign({ target }) {
  if (!target.matches(".signed > button")) return;
  const field = $("input", target.parentElement);
  field.focus();
  enter(field, valueOf(field).startsWith("-") ? field.value.trim().slice(1) : `-${field.value.trim().replace(/^\+/, "")}`);
}

export function setUpNumbers() {
  for (const within of [document, ...$$("template").map((template) => template.content)]) {
    for (const box of $$(".signed", within)) box.append($("#sign-template").content.cloneNode(true));
  }
  document.addEventListener("keydown", stepByArrow);
  document.addEventListener("click", changeSign);
  // The field keeps the focus, or the phone would put its keyboard away.
  document.addEventListener("mousedown", (event) => event.target.matches(".signed > button") && event.preventDefault());
}
