// The two ways back to a form: Undo under Draw, and the list of earlier forms.

import { $, counted, setText, showRows } from "./dom.js";
import { contentOf, draft, emptyDraft, forgetEarlierForms, forgetSteps } from "./draft.js";
import { isBlank, lastStep, replaceDraft, savedForms, undo } from "./draft.js";
import { drawMask, maskOf } from "./mask.js";
import { ask, uploadUrl } from "./server.js";

const THUMBNAIL_SIDE = 144;
const MOST_UPLOADS = 2000;
const dialog = $("#earlier");

export function showUndo() {
  $("#undo").hidden = !lastStep();
  setText($("#undo span"), lastStep() ?? "");
}

export function hideUndo() {
  forgetSteps();
  showUndo();
}

const whole = (form) => ({ ...emptyDraft(), ...form });

function picturesOf(form) {
  const inRows = [...form.controls, ...form.adapters].flatMap((row) => row.pictures);
  return [...form["init-img"], ...inRows, ...form["ref-image"], ...form["ip-adapter-image"]];
}

// The server deletes the uploads that were used longest ago, and cannot know by itself which ones a form holds.
export function keepUploads() {
  const pictures = [draft, ...savedForms().map(({ form }) => whole(form))].flatMap(picturesOf);
  const masks = (picture) => (picture.mask ?? []).flatMap((edit) => edit.file ?? []);
  const ids = new Set(pictures.flatMap((picture) => [picture, ...masks(picture)]).map((each) => each.id));
  if (ids.size) ask("page/uploads/in-use", "PUT", { ids: [...ids].slice(0, MOST_UPLOADS).reverse() }).catch(() => {});
}

function summary(form) {
  const pictures = picturesOf(form).map((each) => each.name + (maskOf(each) ? " (masked)" : ""));
  const rows = [[form.lora, "LoRA"], [form.controls, "ControlNet"], [form.repairs, "repair"], [form.vary, "comparison"]];
  const counts = rows.filter(([list]) => list.length).map(([list, noun]) => counted(list.length, noun));
  const { model, seed } = form.values;
  return [...pictures, ...counts, model, seed && `seed ${seed}`].filter(Boolean).join(" · ");
}

function showEarlierForm(row, form) {
  const [picture] = picturesOf(form);
  $(".thumbnail", row).hidden = !picture;
  if (picture) {
    $("img", row).src = uploadUrl(picture, "thumbnail");
    drawMask($("canvas", row), picture, THUMBNAIL_SIDE);
  }
  $(".prompt", row).textContent = form.values.prompt || "(no prompt)";
  $(".summary", row).textContent = summary(form);
  $("button", row).onclick = () => {
    dialog.close();
    replaceDraft("An earlier form was opened.", form);
    $("#draw").focus({ preventScroll: true });
    $("#form [name=prompt]").scrollIntoView({ block: "center" });
  };
}

function showEarlierForms() {
  const seen = new Set([contentOf(draft)]);
  const isNew = (form) => !seen.has(contentOf(form)) && seen.add(contentOf(form));
  const entries = savedForms().filter(({ form }) => !isBlank(form) && isNew(form));
  showRows($("ul", dialog), "#earlier-template", entries, (entry) => entry.key, (row, { form }) => showEarlierForm(row, whole(form)));
  $("#forget-forms").hidden = !entries.length;
}

$("#undo-step").onclick = () => {
  undo();
  if (!lastStep()) $("#draw").focus({ preventScroll: true });
};
$("#undo .icon").onclick = () => {
  hideUndo();
  $("#draw").focus({ preventScroll: true });
};
$("#open-earlier").onclick = () => {
  showEarlierForms();
  dialog.showModal();
};
$("#forget-forms").onclick = () => {
  if (!confirm("Delete all earlier forms from this browser?")) return;
  forgetEarlierForms();
  showUndo();
  dialog.close();
};
