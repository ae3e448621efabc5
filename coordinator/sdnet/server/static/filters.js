// The gallery's search box and filters. A filter's field is named after its parameter, in the listing and in the address.

import { $, $$, setText, showRows } from "./dom.js";
import { enterSearch, place, remember, sameFilters } from "./navigation.js";

const TYPING_MS = 150;
const form = $("#filters");
const fields = $$("[name]", form);
let known = { models: [], folders: [], deleted: 0 };
let typedIn = null; // the field whose typing made the current entry of the history
let timer = null;
let onChange = () => {};

// A choice from the address is kept even if the library has no such pictures, so that the field shows what is asked for.
function showChoices(name, any, choices) {
  const wanted = place.filters[name] ?? "";
  const all = [["", any], ...choices];
  if (!all.some(([value]) => value === wanted)) all.push([wanted, wanted]);
  showRows(form.elements[name], "#choice-template", all, ([value]) => value, (option, [value, text]) => {
    option.value ||= value;
    setText(option, text);
  });
  if (form.elements[name].value !== wanted) form.elements[name].value = wanted; // its list may be open
}

export function showFacets(facets = known) {
  known = facets;
  const { filters } = place;
  showChoices("model", "Any", known.models.map((model) => [model, model]));
  showChoices("folder", "All folders", known.folders.map(({ id, name }) => [id, name]));
  form.elements.folder.hidden = known.folders.length < 2 && !filters.folder;
  form.elements.verdict.closest("label").hidden = !known.folders.some(({ is_farm: isFarm }) => isFarm) && !filters.verdict;
  $("#starred").ariaPressed = Boolean(filters.starred);
  const folded = $$("#more-filters [name]").filter(({ name }) => filters[name]).length;
  setText($("#show-filters"), folded ? `Filters (${folded})` : "Filters");
  $("#clear-filters").hidden = !Object.keys(filters).some((name) => name !== "deleted");
  $("#show-deleted").hidden = !known.deleted && !filters.deleted;
  setText($("#show-deleted"), filters.deleted ? "Back to the gallery" : `Recently deleted (${known.deleted.toLocaleString("en")})`);
  $("#deleted-note").hidden = !filters.deleted;
  setText($("#gallery-title"), filters.deleted ? "Recently deleted" : "Gallery");
}

export function showFilters() {
  clearTimeout(timer);
  typedIn = null;
  showFacets();
  for (const field of fields) field.value = place.filters[field.name] ?? "";
}

// Typing on in one field makes one entry in the history.
function apply(wanted, field = null) {
  const filters = Object.fromEntries(Object.entries(wanted).filter(([, value]) => value));
  if (sameFilters(filters, place.filters)) return;
  if (field && field === typedIn) remember({ filters, scroll: null });
  else enterSearch(filters);
  typedIn = field;
  showFacets();
  onChange();
}

// A year that is half typed is out of the field's range.
const typed = () => Object.fromEntries(fields.map((field) => [field.name, field.validity.valid ? field.value.trim() : ""]));

function replaceFilters(filters) {
  apply(filters);
  showFilters();
}

export const toggleFilter = (name, value) =>
  replaceFilters({ ...place.filters, ...typed(), [name]: place.filters[name] === value ? "" : value });

export function setUpFilters(listener) {
  onChange = listener;
  const applyTyped = (field) => apply({ ...place.filters, ...typed() }, field);
  form.oninput = ({ target }) => {
    clearTimeout(timer);
    if (target.matches("select")) applyTyped(null);
    else timer = setTimeout(() => applyTyped(target), TYPING_MS);
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    applyTyped(form.elements.q);
    typedIn = null;
    if (matchMedia("(hover: none)").matches) form.elements.q.blur(); // the keyboard covers the results
  };
  form.addEventListener("focusin", () => (typedIn = null));
  $("#starred").onclick = () => toggleFilter("starred", "1");
  $("#show-filters").onclick = ({ target }) => (target.ariaExpanded = form.classList.toggle("unfolded"));
  $("#show-deleted").onclick = () => {
    replaceFilters({ deleted: place.filters.deleted ? "" : "1" });
    $("#gallery-title").focus();
  };
  $("#clear-filters").onclick = () => {
    $("#gallery-title").focus({ preventScroll: true }); // the button is about to go
    replaceFilters({ deleted: place.filters.deleted });
  };
  showFilters();
}
