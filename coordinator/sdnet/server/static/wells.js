// The places in the form that take pictures, and their thumbnails.

import { loadMask, openBrush } from "./brush.js";
import { $, identity, setText, showRows } from "./common.js";
import { openUpscale } from "./dialogs.js";
import { changed, draft } from "./draft.js";
import { acceptFiles, chooseFiles } from "./files.js";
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
    held.get(well).splice(held.get(well).indexOf(picture), 1);
    changed();
    $(".choosing button:not([hidden])", well).focus();
  };
}

// Resolves to whether every file was taken. One that is no picture does not keep out the others.
function receive(well, files, replace) {
  const take = async () => {
    const pictures = [];
    const refusals = [];
    for (const file of files) await upload(file).then((each) => pictures.push(each), (error) => refusals.push(error));
    arriving.delete(taking);
    const list = held.get(well);
    if (pictures.length && replace) list.length = 0;
    // The size that was there is for another picture, and would crop this one.
    if (pictures.length && !list.length && well === startWell) draft.values.width = draft.values.height = "";
    list.push(...pictures);
    changed();
    if (refusals.length) showProblem(new Mistake(well, [...new Set(refusals.map((each) => each.message))].join(". ")));
    return !refusals.length;
  };
  const taking = take();
  arriving.set(taking, well);
  well.closest("details").open = true;
  showWell(well, held.get(well));
  well.scrollIntoView({ block: "nearest" });
}

acceptFiles((files, target) => {
  if ($("#brush").open) return loadMask(files);
  $("dialog[open]")?.close();
  const section = target.closest(".row, #references, #control");
  const well = target.closest(".well") ?? (section && $(".well", section)) ?? startWell;
  receive(well, files, !collects(well));
});
