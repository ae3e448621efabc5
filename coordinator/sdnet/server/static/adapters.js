// Converts the form's IP-Adapters to their flags, and back. The first has fields of its own, and the others are rows.

import { offered } from "./choices.js";
import { $, $$ } from "./dom.js";
import { Mistake } from "./messages.js";
import { reference } from "./server.js";

export const isFaceId = (name) => /face[-_ ]?id/i.test(name ?? "");

// `typed` holds the first one's fields.
export function flagsOfAdapters(draft, typed) {
  const first = draft["ip-adapter-image"];
  if (!draft.adapters.length) return { "ip-adapter-image": first.map(reference) };
  const boxes = $$("[data-rows=adapters] .image-input");
  const lacking = draft.adapters.findIndex((adapter) => !adapter.pictures.length);
  if (lacking >= 0) throw new Mistake(boxes[lacking], "This IP-Adapter needs a picture.");
  const own = { model: typed["ip-adapter"] ?? offered.defaults["ip-adapter"], strength: typed["ip-adapter-strength"], pictures: first };
  if (first.length && !own.model) throw new Mistake($("[name=ip-adapter]"), "These pictures need an IP-Adapter.");
  const all = first.length ? [own, ...draft.adapters] : draft.adapters;
  return {
    "ip-adapter": all.map((adapter) => adapter.model),
    "ip-adapter-strength": all.map((adapter) => adapter.strength || (offered.defaults["ip-adapter-strength"] ?? 1)),
    "ip-adapter-image": all.flatMap((adapter) => adapter.pictures.map(reference)),
    "ip-adapter-counts": all.map((adapter) => adapter.pictures.length),
  };
}

// Returns the rows, and leaves only the first adapter in `options`.
export function takeAdapters(options) {
  const { "ip-adapter": models, "ip-adapter-strength": strengths, "ip-adapter-counts": counts } = options;
  delete options["ip-adapter-counts"];
  if (!Array.isArray(models)) return [];
  const waiting = [...options["ip-adapter-image"]];
  const [first, ...rows] = models.map((model, at) => ({ model, strength: String(strengths[at]), pictures: waiting.splice(0, counts[at]) }));
  Object.assign(options, { "ip-adapter": first.model, "ip-adapter-strength": first.strength, "ip-adapter-image": first.pictures });
  return rows;
}
