// What queues a job without touching the form: the dialogs Upscale and Vary, and Cut out.

import { offered, setValue } from "./choices.js";
import { $, setText } from "./dom.js";
import { typedValues } from "./jobs.js";
import { checkFields, clearProblem, showNotes, showProblem } from "./messages.js";
import { valueOf } from "./numbers.js";
import { queue } from "./server.js";
import { crops, dimensions, rivalsOf } from "./sizes.js";

const PLAIN_SCALE = "2"; // for Lanczos and Nearest, which have none of their own
const upscale = $("#upscale");
const fields = $("form", upscale).elements;
const { "upscale-model": upscaler, "upscale-scale": scale, "upscale-width": width, "upscale-height": height } = fields;
let subject = null; // the picture in the dialog Upscale
let toPrint = () => {};

export const whenPrinting = (listener) => (toPrint = listener);

export async function cutOut(picture) {
  clearProblem();
  showNotes(await queue([{ mode: "upscale", "upscale-model": null, "init-img": picture, "remove-background": true }]));
  $("#stage").scrollIntoView({ block: "nearest" });
}

function open(dialog, jobOf, notes = []) {
  const form = $("form", dialog);
  let sending = false;
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (sending) return;
    sending = true;
    try {
      checkFields(form);
      showNotes([...notes, ...(await queue([jobOf(typedValues(form))]))]);
      dialog.close();
      $("#stage").scrollIntoView({ block: "nearest" });
    } catch (error) {
      showProblem(error, $(".primary", form));
    }
    sending = false;
  };
  form.oninput = dialog.onclose = clearProblem;
  dialog.showModal();
}

const isNetwork = () => offered.lists.networks?.includes(upscaler.value);
const hasSize = () => Boolean(valueOf(width) || valueOf(height));

// The blank fields show what the others come to.
function showUpscaledSize() {
  const typed = { width: Number(valueOf(width)), height: Number(valueOf(height)) };
  const usual = isNetwork() ? "" : PLAIN_SCALE;
  const covering = Math.max(typed.width / subject.width, typed.height / subject.height);
  const factor = hasSize() ? covering : Number(valueOf(scale) || usual);
  scale.placeholder = hasSize() ? "as the size needs" : usual || "the upscaler's own";
  width.placeholder = Math.round(subject.width * factor) || "automatic";
  height.placeholder = Math.round(subject.height * factor) || "automatic";
  const isCropped = typed.width && typed.height && crops(typed, subject);
  $("#upscale-hint").classList.toggle("note", Boolean(isCropped));
  setText($("#upscale-hint"), isCropped ? "It will be cropped to fit that shape." : "Give one side to keep its shape.");
}

upscale.addEventListener("input", ({ target }) => {
  for (const flag of rivalsOf(target.name)) fields[flag].value = "";
  showUpscaledSize();
});

// `drawn` is the gallery's key for the picture, and `earlier` a job whose settings to start from.
export function openUpscale(picture, { drawn, earlier } = {}) {
  subject = picture;
  $(".subject", upscale).textContent = `${picture.name}, ${dimensions(picture)}`;
  if (earlier) for (const each of [upscaler, scale, width, height]) setValue(each, String(earlier[each.name] ?? ""));
  showUpscaledSize();
  $("#to-print").onclick = () => {
    upscale.close();
    toPrint(picture, drawn);
  };
  open(upscale, (typed) => ({
    "remove-background": false,
    ...earlier,
    mode: "upscale",
    "init-img": picture,
    "upscale-scale": isNetwork() || hasSize() ? null : PLAIN_SCALE,
    "upscale-width": null,
    "upscale-height": null,
    ...typed,
  }));
}

export function openVary(job, notes) {
  const same = { ...job };
  delete same.subseed;
  open($("#vary"), (typed) => ({ ...same, ...typed }), notes);
}
