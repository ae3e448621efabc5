// What queues a job without touching the form: the dialogs Upscale and Vary, and Cut out.

import { offered, setValue } from "./choices.js";
import { $ } from "./dom.js";
import { typedValues } from "./jobs.js";
import { checkFields, clearProblem, showNotes, showProblem } from "./messages.js";
import { queue } from "./server.js";
import { dimensions } from "./sizes.js";

const PLAIN_SCALE = "2"; // for Lanczos and Nearest, which have none of their own
const upscale = $("#upscale");
const { "upscale-model": upscaler, "upscale-scale": scale } = $("form", upscale).elements;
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

upscaler.onchange = () => (scale.placeholder = isNetwork() ? "the upscaler's own" : PLAIN_SCALE);

// `drawn` is the gallery's key for the picture, and `earlier` a job whose settings to start from.
export function openUpscale(picture, { drawn, earlier } = {}) {
  $(".subject", upscale).textContent = `${picture.name}, ${dimensions(picture)}`;
  if (earlier) {
    setValue(upscaler, earlier["upscale-model"] ?? "");
    setValue(scale, String(earlier["upscale-scale"] ?? ""));
  }
  upscaler.onchange();
  $("#to-print").onclick = () => {
    upscale.close();
    toPrint(picture, drawn);
  };
  open(upscale, (typed) => ({
    "remove-background": false,
    ...earlier,
    mode: "upscale",
    "init-img": picture,
    "upscale-scale": isNetwork() ? null : PLAIN_SCALE,
    ...typed,
  }));
}

export function openVary(job, notes) {
  const same = { ...job };
  delete same.subseed;
  open($("#vary"), (typed) => ({ ...same, ...typed }), notes);
}
