// Shows the page's one error beside its field, and the warnings under Draw. The server has already worded both.

import { $, $$, showRows } from "./dom.js";
import { faultOf } from "./numbers.js";
import { Unavailable, ownJobs } from "./server.js";

const problem = Object.assign(document.createElement("p"), { id: "problem", className: "problem wide" });
problem.setAttribute("role", "alert");
let passing = false;

// This is a mistake that the page finds by itself, in the element `field`.
export class Mistake extends Error {
  constructor(field, message) {
    super(message);
    this.field = field;
  }
}

// Returns an input, or a group of them such as the grid's rows.
function fieldFor(flag, form) {
  if (!flag || !form) return null;
  return $(`[name="${flag}"]:enabled, [data-flag~="${flag}"]`, form);
}

// The error goes under the field of `form` that is at fault, which is marked, or else after `place`.
export function showProblem(error, place = $("#draw"), form = place.closest("form")) {
  clearProblem();
  const field = error.field ?? fieldFor(error.flag, form);
  problem.textContent = error.message;
  if (error.entry) offerDownload(problem, error.entry);
  passing = error instanceof Unavailable;
  (field ? (field.closest(".signed") ?? field.closest("label") ?? field) : place).after(problem);
  for (const section of $$("details")) section.open ||= section.contains(problem);
  field?.setAttribute("aria-invalid", "true");
  field?.setAttribute("aria-describedby", problem.id);
  if (field?.matches("input, select, textarea")) field.focus({ preventScroll: true });
  problem.scrollIntoView({ block: "nearest" });
}

// Adds a button to a message. `catalogue.js` answers it with that entry.
export function offerDownload(message, entry) {
  const button = $("#download-offer-template").content.firstElementChild.cloneNode(true);
  button.dataset.entry = entry;
  message.append(button);
}

export function clearProblem() {
  problem.remove();
  for (const field of $$("[aria-invalid]")) {
    field.removeAttribute("aria-invalid");
    field.removeAttribute("aria-describedby");
  }
}

// This is called when the server is back, or has room or devices again.
export function clearPassingProblem() {
  if (passing) clearProblem();
}

export function clearDownloadOffer() {
  if ($("[data-entry]", problem)) clearProblem();
}

export function showNotes(notes) {
  const texts = [...new Set(notes)];
  showRows($("#notes"), "#line-template", texts, String, (row, text) => (row.textContent = text));
}

const reported = new Set(); // the jobs whose late warnings have been shown

// A detector may find nothing, which is only known once the picture is drawn.
export function showLateWarnings(warnings) {
  const news = warnings.filter(({ job }) => ownJobs.has(job) && !reported.has(job));
  for (const { job } of news) reported.add(job);
  if (news.length) showNotes([...$$("#notes li").map((row) => row.textContent), ...news.map(({ text }) => text)]);
}

// Throws for the first field that is at fault. Those that are switched off do not count.
export function checkFields(form) {
  for (const field of $$(":is(input, select):enabled", form)) {
    const fault = field.validationMessage || faultOf(field);
    if (fault) throw new Mistake(field, fault);
  }
}
