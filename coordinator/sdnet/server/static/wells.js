// The places in the form that take pictures, and their thumbnails.

import { loadMask, openBrush } from "./brush.js";
import { $, $$, identity, setText, showRows } from "./common.js";
import { openUpscale } from "./dialogs.js";
import { changed, draft, undoable } from "./draft.js";
import { acceptFiles, chooseFiles } from "./files.js";
import { keepUploads } from "./history.js";
import { drawMask, maskOf } from "./mask.js";
import { Mistake, showProblem } from "./messages.js";
import { upload, uploadUrl } from "./server.js";
import { dimensions } from "./sizes.js";

const THUMBNAIL_SIDE = 144;
const startWell = $("#start .well");
const held = new WeakMap(); // each well's list in the draft
const arriving = new Map(); // from each upload under way to its well

// These are used together. The others give one job each, so a new picture replaces the old unless it is added.
const collects = (well) => Boolean(well.closest("#references"));

export const uploadsDone = () => Promise.all(arriving.keys());

export function showWell(well, pictures) {
  if (!held.has(well)) setUp(well);
  held.set(well, pictures);
  showRows($("ul", well), "#upload-template", pictures, identity, (row, picture) => showUpload(row, picture, well));
  $(".choose", well).hidden = pictures.length > 0 && collects(well);
  $(".add", well).hidden = !pictures.length;
  const empty = ["or drop or paste", well.dataset.empty].filter(Boolean).join(", ");
  const each = pictures.length > 1 && !collects(well) ? "one job for each" : "";
  setText($(".choosing span", well), [...arriving.values()].includes(well) ? "Uploading…" : pictures.length ? each : empty);
}

function setUp(well) {
  well.append($("#well-template").content.cloneNode(true));
  for (const [name, replace] of [["Choose", true], ["Add", false]]) {
    const button = $(`.${name.toLowerCase()}`, well);
    button.setAttribute("aria-label", `${name} ${well.dataset.name}`);
    button.onclick = () => chooseFiles(true, (files) => receive(well, files, replace));
  }
}

function showUpload(row, picture, well) {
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
  $(".start-only", row).hidden = well !== startWell;
  $(".mask", row).onclick = () => openBrush(picture);
  $(".upscale", row).onclick = () => openUpscale(picture);
  $(".remove", row).setAttribute("aria-label", `Remove ${picture.name}`);
  $(".remove", row).onclick = () => {
    const list = held.get(well);
    undoable(`“${picture.name}” was removed.`, () => list.splice(list.indexOf(picture), 1));
    $(".choosing button:not([hidden])", well).focus();
  };
}

export function putPictures(well, pictures, replace) {
  const list = held.get(well);
  // A picture that is chosen again, as it must be once the server has deleted it, keeps its mask.
  const renewed = pictures.map((picture) => ({ ...(replace && list.find(({ id }) => id === picture.id)), ...picture }));
  const replaced = replace ? list.filter((old) => !pictures.some(({ id }) => id === old.id)) : [];
  // The size that was there is for another picture, and would crop this one.
  const isNewStart = well === startWell && replaced.length === list.length;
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
function receive(well, files, replace) {
  const take = async () => {
    const pictures = [];
    const refusals = [];
    for (const file of files) await upload(file).then((each) => pictures.push(each), (error) => refusals.push(error));
    arriving.delete(taking);
    if (pictures.length) putPictures(well, pictures, replace);
    else changed();
    if (refusals.length) showProblem(new Mistake(well, [...new Set(refusals.map((each) => each.message))].join(". ")));
    return !refusals.length;
  };
  const taking = take();
  arriving.set(taking, well);
  well.closest("details").open = true;
  showWell(well, held.get(well));
  well.scrollIntoView({ block: "nearest" });
}

// Where a file goes that is dropped on `target`: to a well, or to the button that adds a ControlNet for it.
function destination(target) {
  if ($("#brush").open) return $("#brush");
  const beside = target.closest("[data-beside]")?.dataset.beside;
  if (beside) return $(`.well[data-flag=${beside}]`);
  const within = target.closest("#control .row, #references");
  const add = target.closest("#control") && $("[data-add=controls]");
  return target.closest(".well") ?? (within && $(".well", within)) ?? add ?? startWell;
}

acceptFiles(destination, (files, place) => {
  if (place.id === "brush") return loadMask(files);
  $("dialog[open]")?.close();
  if (place.matches(".well")) return receive(place, files, !collects(place));
  if (place.hidden) return showProblem(new Mistake(place, "There is no room for another ControlNet."));
  place.click();
  receive($$("#control .well").at(-1), files, true);
});
