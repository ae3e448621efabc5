// What the server offers: the entries of each list, and the defaults of the chosen model.

import { $$ } from "./dom.js";
import { valueOf } from "./numbers.js";
import { Unavailable, ask } from "./server.js";

export const offered = { lists: {}, defaults: {} };
let model; // that the defaults are for; undefined until they have come
let listed = false;
let asking = false;

// A value that is not on offer stays in its list, so that the server refuses it by name and nothing takes its place.
export function setValue(field, value) {
  if (field.options && value && ![...field.options].some((option) => option.value === value)) {
    field.add(new Option(value, value));
  }
  if (valueOf(field) !== value) field.value = value;
}

const shownLists = new WeakMap();

export function showChoices(within) {
  for (const hint of $$("[data-lacking]", within)) hint.hidden = offered.lists[hint.dataset.lacking]?.length !== 0;
  for (const select of $$("[data-choices]", within)) {
    const names = offered.lists[select.dataset.choices] ?? [];
    if (shownLists.get(select) === names.join("\n")) continue;
    shownLists.set(select, names.join("\n"));
    const { value } = select;
    const blank = [...select.options].filter((option) => !option.value);
    select.replaceChildren(...blank, ...names.map((name) => new Option(name, name)));
    if (value) setValue(select, value);
  }
}

// The lists will be fetched again, since files may have been added.
export function forgetChoices() {
  listed = false;
  if (!offered.defaults.model) model = undefined; // A server that had no model may have one now.
}

// Asks for whatever is missing, and says whether anything came. What fails is left for the next call.
export async function loadChoices(wanted) {
  if (asking || (listed && model === wanted)) return false;
  asking = true;
  const lists = async () => {
    offered.lists = await ask("page/choices");
    listed = true;
  };
  const defaults = async () => {
    // A model that cannot be read has no defaults, and Draw says why.
    const unreadable = (error) => (error instanceof Unavailable ? Promise.reject(error) : {});
    offered.defaults = await ask(`page/placeholders?model=${encodeURIComponent(wanted)}`).catch(unreadable);
    model = wanted;
  };
  const started = [];
  if (!listed) started.push(lists());
  if (model !== wanted) started.push(defaults());
  const calls = await Promise.allSettled(started);
  asking = false;
  return calls.some((call) => call.status === "fulfilled");
}
