// What can be done with a finished picture, beside the stage and in the viewer.

import { FIELDS } from "../page/fields.js";
import { openBrush } from "./brush.js";
import { cutOut, openUpscale, openVary, whenPrinting } from "./dialogs.js";
import { $, $$, keepingFocus } from "./dom.js";
import { draft, emptyDraft, replaceDraft } from "./draft.js";
import { putPictures } from "./image_inputs.js";
import { draftOfJob } from "./jobs.js";
import { clearProblem, showNotes, showProblem } from "./messages.js";
import { FACES } from "./repairs.js";
import { ask, describe, pictureUrl } from "./server.js";
import { crops, extendedSize } from "./sizes.js";

const FIRST_PRINT_SIZE = "A4 at 300 dpi";
const FIRST_SHAPES = ["16:9", "1:1"]; // the second is for a picture that has the first

const asUpload = (key) => ask(`page/gallery/${key}/upload`, "POST");
const settingsOf = (key) => ask(`page/gallery/${key}/settings`, "POST");

// An upscaled picture keeps only the text of its prompts, in which the LoRAs are tags. A photo has none.
async function promptedForm(key) {
  const { parameters } = key ? await describe(key).catch(() => ({})) : {};
  if (!parameters?.Prompt) return draft;
  const prompts = { prompt: parameters.Prompt, "negative-prompt": parameters["Negative prompt"] ?? "" };
  return { ...draft, values: { ...draft.values, ...prompts }, lora: [] };
}

// Returns the settings that make a picture look as it does, which go on when part of it is redrawn.
// With `adapters`, so do its IP-Adapters, which say whose face it has.
async function styleOf(key, { adapters = false } = {}) {
  const { job } = key ? await settingsOf(key).catch(() => ({})) : {};
  const form = job?.model ? draftOfJob(job) : await promptedForm(key);
  const goesOn = (flag) => FIELDS[flag]?.style || (adapters && FIELDS[flag]?.adapter);
  const kept = (object) => Object.fromEntries(Object.entries(object).filter(([flag]) => goesOn(flag)));
  const style = { values: kept(form.values), carried: kept(form.carried), lora: form.lora };
  return adapters ? { ...style, "ip-adapter-image": form["ip-adapter-image"], adapters: form.adapters } : style;
}

function reveal(element, shown = element) {
  $("#viewer").close();
  for (const section of $$("#form details.active")) section.open = true;
  element.focus({ preventScroll: true });
  shown.scrollIntoView({ block: "center" });
}

const ACTIONS = {
  async upscale(key) {
    const picture = await asUpload(key);
    $("#viewer").close();
    openUpscale(picture, { drawn: key });
  },
  async vary(key) {
    const { job, notes } = await settingsOf(key);
    const done = job["upscale-model"] ? "upscaled" : "cut out";
    if (!job.model) throw new Error(`This picture was only ${done}. Vary the one that it was made from.`);
    $("#viewer").close();
    openVary(job, notes);
  },
  async inpaint(key) {
    const [picture, style] = await Promise.all([asUpload(key), styleOf(key)]);
    replaceDraft("Inpaint replaced the form.", { ...style, "init-img": [picture] });
    reveal($("#start .mask"));
    openBrush(picture);
  },
  async extend(key) {
    const [picture, style] = await Promise.all([asUpload(key), styleOf(key)]);
    style.values.outpaint = FIRST_SHAPES.find((shape) => crops(extendedSize(shape, picture), picture));
    replaceDraft("Extend replaced the form.", { ...style, "init-img": [picture] });
    reveal($("#form [name=outpaint]"));
  },
  async repair(key) {
    const [picture, style] = await Promise.all([asUpload(key), styleOf(key, { adapters: true })]);
    style.values.mode = "adetailer";
    replaceDraft("Repair replaced the form.", { ...style, "init-img": [picture], repairs: [{ model: FACES }] });
    reveal($("#repair select"));
  },
  async cut(key) {
    await cutOut(await asUpload(key));
    $("#viewer").close();
  },
  async reuse(key) {
    const { job, notes } = await settingsOf(key);
    if (job.mode === "upscale" && job["upscale-model"]) {
      $("#viewer").close();
      return openUpscale(job["init-img"], { earlier: job });
    }
    const cutOnly = job.mode === "upscale" && { "init-img": job["init-img"], "remove-background": true };
    replaceDraft("Use settings replaced the form.", draftOfJob(cutOnly || job));
    showNotes(notes);
    $("#settings").open = true;
    reveal($("#draw"), $("#form [name=prompt]")); // The focus would open a phone's keyboard in the prompt.
  },
};

export async function startFrom(key) {
  putPictures($("#start .image-input"), [await asUpload(key)], true);
  reveal($("#start .mask"));
}

whenPrinting(async (picture, drawn) => {
  const next = { ...emptyDraft(), ...(drawn ? await styleOf(drawn) : draft) };
  next["init-img"] = [{ ...picture, mask: [], undone: [] }];
  next.values = { ...next.values, tiled: FIRST_PRINT_SIZE, strength: "", "hires-scale": "" };
  replaceDraft("The form was set up for a print.", next);
  reveal($("#form [name=tiled]"));
});

for (const bar of $$("#stage-actions, #viewer-actions")) bar.append($("#actions-template").content.cloneNode(true));

// `about` is what the server says of the picture, as far as that has come.
export function showActions(bar, key, { picture, has_settings: recorded = true } = {}) {
  const hideSome = () => $$("[data-recorded]", bar).forEach((button) => (button.hidden = !recorded));
  keepingFocus(hideSome, () => [$("a", bar)]);
  Object.assign($("a", bar), { href: pictureUrl(key), download: picture?.name ?? "" });
  for (const button of $$("button", bar)) {
    button.onclick = async () => {
      if (button.getAttribute("aria-busy") === "true") return;
      clearProblem();
      button.setAttribute("aria-busy", true);
      await ACTIONS[button.dataset.action](key).catch((error) => showProblem(error, bar));
      button.setAttribute("aria-busy", false);
    };
  }
}
