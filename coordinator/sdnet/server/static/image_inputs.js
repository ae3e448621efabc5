// The image inputs of the form: the boxes that take pictures and show their thumbnails.

import { loadMask, openBrush } from "./brush.js";
import { cutOut, openUpscale } from "./dialogs.js";
import { $, $$, acceptFiles, chooseFiles, identity, keepingFocus, setText, showRows } from "./dom.js";
import { changed, draft, undoable } from "./draft.js";
import { keepUploads } from "./history.js";
import { drawMask, maskOf } from "./mask.js";
import { Mistake, showProblem } from "./messages.js";
import { upload, uploadUrl } from "./server.js";
import { dimensions } from "./sizes.js";

const THUMBNAIL_SIDE = 144;
const startBox = $("#start .image-input");
const referenceBox = $("[data-flag~=ref-image]");
const held = new WeakMap(); // each box's list in the draft
const arriving = new Map(); // from each upload under way to its box

// Reference pictures are used together. The others give one job each, so a new picture replaces the old unless it is added.
const collects = (box) => Boolean(box.closest("#references"));

export const uploadsDone = () => Promise.all(arriving.keys());

export function showImageInput(box, pictures) {
  if (!held.has(box)) setUp(box);
  held.set(box, pictures);
  showRows($("ul", box), "#upload-template", pictures, identity, (row, picture) => showUpload(row, picture, box));
  $(".add", box).hidden = !pictures.length;
  keepingFocus(() => ($(".choose", box).hidden = pictures.length > 0 && collects(box)), () => [$(".add", box)]);
  setText($(".choosing span", box), hint(box, pictures));
}

function hint(box, pictures) {
  if ([...arriving.values()].includes(box)) return "Uploading…";
  if (!pictures.length) return ["or drop or paste", box.dataset.empty].filter(Boolean).join(", ");
  return pictures.length > 1 && !collects(box) ? "one job for each" : "";
}

function setUp(box) {
  box.append($("#image-input-template").content.cloneNode(true));
  for (const [name, replace] of [["Choose", true], ["Add", false]]) {
    const button = $(`.${name.toLowerCase()}`, box);
    button.setAttribute("aria-label", `${name} ${box.dataset.name}`);
    button.onclick = () => chooseFiles(true, (files) => receive(box, files, replace));
  }
}

function showUpload(row, picture, box) {
  const image = $("img", row);
  const describe = () => {
    const gone = image.complete && !image.naturalWidth;
    $(".size", row).textContent = gone ? "no longer on the server" : dimensions(picture) + (maskOf(picture) ? ", masked" : "");
  };
  image.onerror = image.onload = describe;
  image.src ||= uploadUrl(picture, "thumbnail");
  describe();
  $(".name", row).textContent = $(".name", row).title = picture.name;
  drawMask($("canvas", row), picture, THUMBNAIL_SIDE);
  $(".start-only", row).hidden = box !== startBox;
  $(".mask", row).onclick = () => openBrush(picture);
  $(".upscale", row).onclick = () => openUpscale(picture);
  $(".cut-out", row).onclick = () => cutOut(picture).catch((error) => showProblem(error, box, null));
  if (box === referenceBox) showPreprocessor(row, picture);
  $(".remove", row).setAttribute("aria-label", `Remove ${picture.name}`);
  $(".remove", row).onclick = () => {
    const list = held.get(box);
    undoable(`“${picture.name}” was removed.`, () => list.splice(list.indexOf(picture), 1));
    $(".choosing button:not([hidden])", box).focus();
  };
}

function showPreprocessor(row, picture) {
  if (!$("select", row)) row.append($("#preprocessor-template").content.cloneNode(true));
  const select = $("select", row);
  select.value = picture.preprocess ?? "";
  select.oninput = () => (picture.preprocess = select.value);
}

export function putPictures(box, pictures, replace) {
  const list = held.get(box);
  // A picture that is chosen again, as it must be once the server has deleted it, keeps its mask.
  const renewed = pictures.map((picture) => ({ ...(replace && list.find(({ id }) => id === picture.id)), ...picture }));
  const replaced = replace ? list.filter((old) => !pictures.some(({ id }) => id === old.id)) : [];
  // The size that was there is for another picture, and would crop this one.
  const isNewStart = box === startBox && replaced.length === list.length;
  const put = () => {
    if (replace) list.length = 0;
    if (isNewStart) draft.values.width = draft.values.height = "";
    list.push(...renewed);
  };
  const what = replaced.length > 1 ? `${replaced.length} pictures were` : `“${replaced[0]?.name}” was`;
  if (replaced.length) undoable(`${what} replaced.`, put);
  else if (isNewStart && (draft.values.width || draft.values.height)) undoable("Width and Height were cleared.", put);
  else {
    put();
    changed();
  }
  keepUploads();
}

// Resolves to whether every file was taken. One that is no picture does not keep out the others.
function receive(box, files, replace) {
  const take = async () => {
    const pictures = [];
    const refusals = [];
    for (const file of files) await upload(file).then((each) => pictures.push(each), (error) => refusals.push(error));
    arriving.delete(taking);
    if (pictures.length) putPictures(box, pictures, replace);
    else changed();
    if (refusals.length) showProblem(new Mistake(box, [...new Set(refusals.map((each) => each.message))].join(" ")));
    return !refusals.length;
  };
  const taking = take();
  arriving.set(taking, box);
  box.closest("details").open = true;
  showImageInput(box, held.get(box));
  box.scrollIntoView({ block: "nearest" });
}

// A file that is dropped on `target` goes to a box, or to the button that adds a ControlNet for it.
function destination(target) {
  if ($("#brush").open) return $("#brush");
  const beside = target.closest("[data-beside]")?.dataset.beside;
  if (beside) return $(`.image-input[data-flag~=${beside}]`);
  const within = target.closest("#control .row, #references .row, #references");
  const add = target.closest("#control") && $("[data-add=controls]");
  return target.closest(".image-input") ?? (within && $(".image-input", within)) ?? add ?? startBox;
}

acceptFiles(destination, (files, place) => {
  if (place.id === "brush") return loadMask(files);
  $("dialog[open]")?.close();
  if (place.matches(".image-input")) return receive(place, files, !collects(place));
  if (place.hidden) return showProblem(new Mistake(place, "There is no room for another ControlNet."));
  place.click();
  receive($$("#control .image-input").at(-1), files, true);
});
