// The forms that this browser has held, in its local storage. Each has a key of its own, which only one page load
// writes to, so no tab overwrites another's form.

const PREFIX = "sdnet.form.3.";
const COUNT = "sdnet.form-count"; // orders the forms, which the clock would not once it has gone back
const MOST_FORMS = 100;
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

// Storage may be switched off or full, and what it holds may be damaged. Gives undefined then.
export function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

const read = (key) => attempt(() => JSON.parse(localStorage.getItem(key)));

export const newKey = () => PREFIX + crypto.getRandomValues(new Uint32Array(2)).join("-");
export const savedForm = (key) => read(key)?.form;
const keys = () => attempt(() => Object.keys(localStorage).filter((key) => key.startsWith(PREFIX))) ?? [];

// Newest first, each as {key, order, form}.
export function savedForms() {
  const entries = keys().map((key) => ({ key, ...read(key) }));
  return entries.filter((entry) => entry.form).sort((one, other) => other.order - one.order);
}

// Says whether it was saved. The oldest forms make room for it.
export function saveForm(key, form) {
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

export function forgetForms() {
  for (const key of keys()) localStorage.removeItem(key);
}

// Versions 1 and 2 kept one form for all tabs. Version 2's has the same shape as ours.
export function migrate() {
  const first = read(FIRST_STORE);
  const known = Object.entries(first ?? {}).filter(([name]) => name in FIRST_NAMES);
  const values = Object.fromEntries(known.map(([name, value]) => [FIRST_NAMES[name], value]));
  const form = read(SECOND_STORE) ?? (first && { values });
  if (!form || !saveForm(newKey(), form)) return;
  localStorage.removeItem(FIRST_STORE);
  localStorage.removeItem(SECOND_STORE);
}
