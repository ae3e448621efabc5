// All that the form holds, and the steps that can be undone. The pictures themselves are uploads.
// Both are kept in the tab's session storage, so that a reload gives each tab its own. A new tab takes the latest form.

import { attempt, forgetForms, migrate, newKey, saveForm, savedForm, savedForms } from "./saved.js";

const TAB_STORE = "sdnet.tab.3";

export const emptyDraft = () => ({
  values: {}, // the text of each field, by flag
  carried: {}, // what "Use settings" brought that has no field
  "init-img": [], // each may have a `mask`, and the edits of it that were `undone`
  "ref-image": [],
  "ip-adapter-image": [],
  lora: [],
  controls: [],
  vary: [],
});

// Equal for two forms that differ only in fields that were touched and left blank.
export function contentOf(form) {
  const values = Object.entries(form.values ?? {}).filter(([, value]) => value !== "");
  return JSON.stringify({ ...emptyDraft(), ...form, values: values.sort() });
}

export const isBlank = (form) => contentOf(form) === contentOf({});

migrate();
const tab = attempt(() => JSON.parse(sessionStorage.getItem(TAB_STORE))) ?? { form: savedForms()[0]?.form };
export const draft = { ...emptyDraft(), ...tab.form };
const listeners = [];
let steps = tab.steps ?? []; // each has the `text` that says what was done, and the `key` of the form before it
let key = newKey();
let saved = contentOf(draft);

export const onChange = (listener) => listeners.push(listener);

function keepTab() {
  // A form that does not fit must not leave an older one in its place, which a reload would prefer to the latest.
  attempt(() => sessionStorage.removeItem(TAB_STORE));
  attempt(() => sessionStorage.setItem(TAB_STORE, JSON.stringify({ form: draft, steps })));
}

export function changed() {
  if (contentOf(draft) !== saved) {
    saved = contentOf(draft);
    saveForm(key, draft);
    keepTab();
  }
  for (const listener of listeners) listener();
}

// Every change that replaces or removes what the user typed, chose or painted must go through this.
export function undoable(text, change) {
  const before = structuredClone(draft);
  change();
  if (!isBlank(before) && contentOf(before) !== contentOf(draft)) {
    // Where the browser stores nothing, the step holds the form itself.
    steps.push(saveForm(key, before) ? { text, key } : { text, form: before });
    key = newKey();
  }
  changed();
}

export function replaceDraft(text, next) {
  undoable(text, () => Object.assign(draft, emptyDraft(), next));
}

// Its form is undefined if newer ones have pushed it out.
const formOf = (step) => step.form ?? savedForm(step.key);

export const lastStep = () => steps.at(-1)?.text;

// What was typed since the step is not lost either: it stays among the earlier forms.
export function undo() {
  const form = formOf(steps.pop());
  if (form) {
    saveForm(key, draft);
    key = newKey();
    Object.assign(draft, emptyDraft(), form);
  }
  steps = steps.filter(formOf);
  keepTab();
  changed();
}

// The forms stay among the earlier ones.
export function forgetSteps() {
  steps = [];
  keepTab();
}

export function forgetEarlierForms() {
  forgetForms();
  forgetSteps();
  saveForm(key, draft);
}

if (!isBlank(draft)) keepTab();
