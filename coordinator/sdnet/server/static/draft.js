// All that the form holds, kept in the browser so that it survives a reload. The pictures themselves are uploads.

const STORE = "sdnet.form.2";
const FIRST_STORE = "sdnet.form.1";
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

export const emptyDraft = () => ({
  values: {}, // the text of each field, by flag
  carried: {}, // what "Use settings" brought that has no field
  "init-img": [], // each may have a `mask`
  "ref-image": [],
  "ip-adapter-image": [],
  lora: [],
  controls: [],
  vary: [],
});

function recall() {
  try {
    const first = Object.entries(JSON.parse(localStorage.getItem(FIRST_STORE)) ?? {});
    const values = first.filter(([name]) => name in FIRST_NAMES).map(([name, value]) => [FIRST_NAMES[name], value]);
    return JSON.parse(localStorage.getItem(STORE)) ?? { values: Object.fromEntries(values) };
  } catch {
    return {};
  }
}

export const draft = { ...emptyDraft(), ...recall() };
const listeners = [];

export const onChange = (listener) => listeners.push(listener);

export function changed() {
  try {
    localStorage.setItem(STORE, JSON.stringify(draft));
  } catch {
    // Storage is switched off. The form then starts afresh each time.
  }
  for (const listener of listeners) listener();
}

export function replaceDraft(next) {
  Object.assign(draft, emptyDraft(), next);
  changed();
}
