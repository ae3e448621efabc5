// The one problem on the page, shown beside its cause, and the notes under Draw.

import { $, $$, showRows } from "./common.js";
import { Unavailable } from "./server.js";
import { translate } from "./words.js";

const problem = Object.assign(document.createElement("p"), { id: "problem", className: "problem wide" });
problem.setAttribute("role", "alert");
let passing = false;

// A mistake that the page finds by itself.
export class Mistake extends Error {
  constructor(field, message) {
    super(message);
    this.field = field;
  }
}

// It goes under the field that it names within `form`, or else after `place`.
export function showProblem(error, place = $("#draw"), form = place.closest("form")) {
  clearProblem();
  const { text, flags } = translate(error.message);
  const named = (flag) => form && $(`[name="${flag}"]:enabled, [data-flag~="${flag}"]`, form);
  const field = error.field ?? flags.map(named).find(Boolean);
  problem.textContent = text;
  passing = error instanceof Unavailable;
  (field ? (field.closest("label") ?? field) : place).after(problem);
  problem.closest("details")?.setAttribute("open", "");
  if (field?.matches("input, select, textarea")) {
    field.setAttribute("aria-invalid", "true");
    field.setAttribute("aria-describedby", problem.id);
    field.focus({ preventScroll: true });
  }
  problem.scrollIntoView({ block: "nearest" });
}

export function clearProblem() {
  problem.remove();
  for (const field of $$("[aria-invalid]")) {
    field.removeAttribute("aria-invalid");
    field.removeAttribute("aria-describedby");
  }
}

// For when the server is back, or has room or devices again.
export function clearPassingProblem() {
  if (passing) clearProblem();
}

export function showNotes(notes) {
  const texts = [...new Set(notes.map((note) => translate(note).text))];
  showRows($("#notes"), "#line-template", texts, String, (row, text) => (row.textContent = text));
}

// Throws for the first field that the browser finds fault with. Those that are switched off do not count.
export function checkFields(form) {
  const field = $(":is(input, select):invalid", form);
  if (field) throw new Mistake(field, field.validationMessage);
}
