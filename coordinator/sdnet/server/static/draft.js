// The draft is all that the form holds. Its pictures are only named, since the server keeps them as uploads.
// The draft and its undo steps are kept in the tab's session storage, so that each tab has its own after a reload.
// Every form is also saved in local storage, under a key that only one page load writes to. So no tab overwrites
// another's form, and a new tab can start with the latest.

import { randomId } from "./dom.js";
import { receiveForms } from "./from_http.js";

const TAB_STORE = "sdnet.tab.3";
const PREFIX = "sdnet.form.3.";
const COUNT = "sdnet.form-count"; // orders the forms, which the clock would not once it has gone back
const MOST_FORMS = 100;
const MOVED_ORDER = 1e12;
const [FIRST_STORE, SECOND_STORE] = ["sdnet.form.1", "sdnet.form.2"];
const FIRST_NAMES = {
  prompt: "prompt",
  negative_prompt: "negative-prompt",
  model: "model",
  width: "width",
  height: "height",
  steps: "steps",
  cfg_scale: "cfg-scale",
  sampler_name: "sampling-method",
  scheduler: "scheduler",
  seed: "seed",
  n_iter: "batch-count",
  strength: "strength",
  hr_scale: "hires-scale",
  hr_strength: "hires-denoising-strength",
};

// Storage may be switched off or full, and what it holds may be damaged. This returns undefined then.
function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

const read = (key) => attempt(() => JSON.parse(localStorage.getItem(key)));

const newKey = () => PREFIX + randomId();
const savedForm = (key) => read(key)?.form;
const keys = () => attempt(() => Object.keys(localStorage).filter((key) => key.startsWith(PREFIX))) ?? [];

// Returns each as {key, order, form}, newest first.
export function savedForms() {
  const entries = keys().map((key) => ({ key, ...read(key) }));
  return entries.filter((entry) => entry.form).sort((one, other) => other.order - one.order);
}

// Returns whether the form was saved. The oldest forms are deleted to make room for it.
function saveForm(key, form) {
  const order = (read(COUNT) ?? 0) + 1;
  const write = () => {
    localStorage.setItem(COUNT, order);
    localStorage.setItem(key, JSON.stringify({ order, form }));
    return true;
  };
  const dropOldest = () => {
    const oldest = savedForms().findLast((entry) => entry.key !== key);
    if (oldest) localStorage.removeItem(oldest.key);
    return Boolean(oldest);
  };
  while (!attempt(write)) if (!dropOldest()) return false;
  if (keys().length > MOST_FORMS) dropOldest();
  return true;
}

function forgetForms() {
  for (const key of keys()) localStorage.removeItem(key);
}

// Format versions 1 and 2 hold one form for all tabs. A form of version 2 has the same shape as one of version 3.
function migrate() {
  const first = read(FIRST_STORE);
  const known = Object.entries(first ?? {}).filter(([name]) => name in FIRST_NAMES);
  const values = Object.fromEntries(known.map(([name, value]) => [FIRST_NAMES[name], value]));
  const form = read(SECOND_STORE) ?? (first && { values });
  if (!form || !saveForm(newKey(), form)) return;
  localStorage.removeItem(FIRST_STORE);
  localStorage.removeItem(SECOND_STORE);
}

export const emptyDraft = () => ({
  values: {}, // the text of each field, by flag
  carried: {}, // what "Use settings" brought that has no field
  "init-img": [], // each may have a `mask`, and the edits of it that were `undone`
  "ref-image": [], // each may say how to `preprocess` it
  "ip-adapter-image": [],
  adapters: [], // the IP-Adapters after the first
  lora: [],
  controls: [],
  repairs: [],
  vary: [],
});

// The result is equal for two forms that differ only in fields that were touched and left blank.
export function contentOf(form) {
  const values = Object.entries(form.values ?? {}).filter(([, value]) => value !== "");
  return JSON.stringify({ ...emptyDraft(), ...form, values: values.sort() });
}

export const isBlank = (form) => contentOf(form) === contentOf({});

// What the page stored at its plain HTTP address counts as older than all that it has stored here.
function storeMoved(key, text) {
  const storage = key === TAB_STORE ? sessionStorage : localStorage;
  if (storage.getItem(key) !== null) return;
  const entry = attempt(() => JSON.parse(text));
  if (key.startsWith(PREFIX) && entry) entry.order -= MOVED_ORDER;
  if (entry) storage.setItem(key, JSON.stringify(entry));
}

await receiveForms(storeMoved);
migrate();
const tab = attempt(() => JSON.parse(sessionStorage.getItem(TAB_STORE))) ?? { form: savedForms()[0]?.form };
export const draft = { ...emptyDraft(), ...tab.form };
const listeners = [];
let steps = tab.steps ?? []; // each has the `text` that says what was done, and the `key` of the form before it
let ownKey = newKey();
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
    saveForm(ownKey, draft);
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
    steps.push(saveForm(ownKey, before) ? { text, key: ownKey } : { text, form: before });
    ownKey = newKey();
  }
  changed();
}

export function replaceDraft(text, next) {
  undoable(text, () => Object.assign(draft, emptyDraft(), next));
}

// A step's form is undefined if newer forms have pushed it out of the storage.
const formOf = (step) => step.form ?? savedForm(step.key);

export const lastStep = () => steps.at(-1)?.text;

// What was typed since the step is not lost either: it stays among the earlier forms.
export function undo() {
  const form = formOf(steps.pop());
  if (form) {
    saveForm(ownKey, draft);
    ownKey = newKey();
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
  saveForm(ownKey, draft);
}

if (!isBlank(draft)) keepTab();
