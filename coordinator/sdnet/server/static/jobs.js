// Converts the form's draft to the jobs that the server takes, and back. A job is sdnet's options, by flag.

import { FIELDS } from "../page/fields.js";
import { flagsOfAdapters, takeAdapters } from "./adapters.js";
import { $, $$, field } from "./dom.js";
import { draft, emptyDraft } from "./draft.js";
import { maskOf } from "./mask.js";
import { Mistake } from "./messages.js";
import { decimalList, valueOf } from "./numbers.js";
import { flagsOfRepairs, takeRepairs } from "./repairs.js";
import { reference } from "./server.js";
import { PRINT_SIZES, SHAPES, extendedSize, printSize } from "./sizes.js";

const MOST_JOBS = 64;
const OFF_IS_BLANK = ["tiled", "outpaint", "mask-invert", "remove-background"]; // their lists have no entry for false
const FRAMING = /^(model|vae|llm.*|width|height|hires(-scale|-width|-height)?|tiled|outpaint.*|only-masked.*|mask-invert|remove-background|.*-detector)$/;
const form = $("#form");

const takesDecimals = (flag) => Boolean($(`[data-rows=vary] [value="${flag}"][data-decimals]`));

export const filled = (object) => Object.fromEntries(Object.entries(object).filter(([, value]) => value !== ""));

export function typedValues(within) {
  const text = (each) => (FIELDS[each.name].kind === "prompt" ? each.value : valueOf(each).trim());
  return filled(Object.fromEntries($$("[name]:enabled", within).map((each) => [each.name, text(each)])));
}

// There is one job for each combination of start and control pictures, as with folders on the command line.
export function jobsOfDraft() {
  const typed = typedValues(form);
  const shared = {
    ...draft.carried,
    ...typed,
    ...flagsOfAdapters(draft, typed),
    ...flagsOfRepairs(draft.repairs),
    lora: draft.lora.map(filled),
    vary: draft.vary.map(({ flag, values }) => `${flag}=${takesDecimals(flag) ? decimalList(values) : values}`),
    "ref-image": draft["ref-image"].map(reference),
  };
  const preprocessors = draft["ref-image"].map((picture) => picture.preprocess ?? "");
  if (preprocessors.some(Boolean)) shared["ref-preprocess"] = preprocessors;
  const starts = draft["init-img"].length ? draft["init-img"] : [null];
  const count = draft.controls.reduce((product, unit) => product * (unit.pictures.length || 1), starts.length);
  if (count > MOST_JOBS) throw new Error(`These pictures make ${count} jobs, and ${MOST_JOBS} is the most.`);
  return starts.flatMap((start) =>
    controlSets(start, shared).map((controls) => ({ ...shared, ...startOptions(start, shared), controls })),
  );
}

// Returns the part of the form's job that decides how its pictures are cropped, scaled and detected.
export function framingJob(start) {
  const flags = Object.entries({ ...draft.carried, ...typedValues(form) }).filter(([flag]) => FRAMING.test(flag));
  const job = Object.fromEntries(flags);
  if (!start && PRINT_SIZES.has(job.tiled)) delete job.tiled;
  if (job["remove-background"] !== "mask") job["remove-background"] = false;
  return { ...job, ...startOptions(start, job), "ref-image": draft["ref-image"].map(reference), "ad-model": null, "ad-model-2": null };
}

function startOptions(start, { tiled, outpaint }) {
  if (!start && PRINT_SIZES.has(tiled)) {
    throw new Mistake(field("tiled"), "This size needs a start picture. Draw one first, then choose Upscale beside it.");
  }
  if (!start) return {};
  const size = PRINT_SIZES.has(tiled) && { tiled: true, ...printSize(tiled, start) };
  const shape = SHAPES.has(outpaint) && { outpaint: true, ...extendedSize(outpaint, start) };
  return { "init-img": reference(start), mask: maskOf(start), ...size, ...shape };
}

// A ControlNet with no picture follows the one that is redrawn.
function controlSets(start, { tiled }) {
  return draft.controls.reduce((sets, { pictures, ...unit }, index) => {
    if (!pictures.length && !start && !tiled) {
      throw new Mistake($$("#control .image-input")[index], "This ControlNet needs a picture, or a start picture to follow.");
    }
    const images = pictures.length ? pictures.map(reference) : [null];
    return sets.flatMap((set) => images.map((image) => [...set, { ...filled(unit), image }]));
  }, [[]]);
}

export function draftOfJob({ "init-img": start, mask, controls = [], lora = [], vary = [], "ref-preprocess": preprocessors = [], ...options }) {
  const given = (object) => Object.entries(object).filter(([, value]) => value !== null);
  const text = (object) => Object.fromEntries(given(object).map(([key, value]) => [key, String(value)]));
  const next = emptyDraft();
  if (start) next["init-img"] = [{ ...start, mask: mask ? [{ file: mask.file }] : [] }];
  next.lora = lora.map(text);
  next.adapters = takeAdapters(options);
  next.repairs = takeRepairs(options);
  options["ref-image"] = options["ref-image"]?.map((picture, at) => ({ ...picture, preprocess: preprocessors[at]?.replace("none", "") })) ?? [];
  next.vary = vary.map((axis) => ({ flag: axis.split("=")[0], values: axis.slice(axis.indexOf("=") + 1) }));
  next.controls = controls.map(({ image, ...unit }) => ({ ...text(unit), pictures: image ? [image] : [] }));
  for (const [flag, value] of Object.entries(options)) {
    // A blank field means the default, so it cannot say "none".
    const typed = field(flag) && value !== null && value !== "" && !(OFF_IS_BLANK.includes(flag) && value === false);
    if (FIELDS[flag]?.kind === "picture") next[flag] = value;
    else if (typed) next.values[flag] = String(value);
    else next.carried[flag] = value;
  }
  return next;
}
