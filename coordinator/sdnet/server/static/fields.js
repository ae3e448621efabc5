// Shows the draft in the form: values, rows, which fields apply, and the defaults behind blank ones.

import { FIELDS } from "../page/fields.js";
import { isFaceId } from "./adapters.js";
import { offered, setValue, showChoices } from "./choices.js";
import { $, $$, field, identity, setText, showRows } from "./dom.js";
import { draft, undoable } from "./draft.js";
import { showImageInput } from "./image_inputs.js";
import { showMaps } from "./maps.js";
import { maskOf } from "./mask.js";
import { valueOf } from "./numbers.js";
import { PRINT_SIZES, SHAPES, crops, dimensions, extendedSize, printSize } from "./sizes.js";

const TILE_STRENGTH = "0.35";
const ROW_NAMES = { lora: "A LoRA", adapters: "An IP-Adapter", controls: "A ControlNet", repairs: "A repair", vary: "A comparison" };
const UNION = /union|promax/i; // in a ControlNet's name
const form = $("#form");
const EXAMPLE = field("prompt").placeholder;
// What each field shows while it is blank, unless the server has a default for it.
const BLANKS = new Map($$("[name]", form).map((each) => [each, each.options?.[0].text ?? each.placeholder]));

const value = (flag) => draft.values[flag] ?? "";
const chosen = (flag) => Boolean(value(flag) || (flag in draft.carried ? draft.carried[flag] : offered.defaults[flag]));
const controlPictures = () => draft.controls.flatMap((unit) => unit.pictures);
const hasAdapters = () => draft["ip-adapter-image"].length > 0 || draft.adapters.length > 0;
const shaper = () => draft["init-img"][0] ?? draft["ref-image"][0] ?? controlPictures()[0];

// It is empty if the form holds a picture, which may say enough.
const usualPrompt = () => offered.defaults.prompt ?? (shaper() || hasAdapters() ? "" : EXAMPLE);

// Returns the prompt that a blank field stands for.
export const blankPrompt = () => ("prompt" in draft.carried ? "" : usualPrompt());

function switches() {
  const start = draft["init-img"].length > 0;
  const hires = chosen("hires-scale");
  const tiles = Boolean(value("tiled"));
  const repairable = start && draft.repairs.length > 0;
  const redraw = start && !(repairable && value("mode"));
  const imagePrompt = draft["ip-adapter-image"].length > 0;
  const first = imagePrompt && (value("ip-adapter") || offered.defaults["ip-adapter"]);
  return {
    start,
    repairable,
    redraw,
    mask: start && (draft["init-img"].some(maskOf) || value("remove-background") === "mask"),
    outpaint: redraw && Boolean(value("outpaint")),
    "image-prompt": imagePrompt,
    faceid: [first, ...draft.adapters.map((adapter) => adapter.model)].some(isFaceId),
    hires,
    tiles,
    enlarging: hires || tiles,
    upscaler: chosen("upscale-model"),
  };
}

export function showForm() {
  for (const list of $$("[data-rows]", form)) showList(list);
  showChoices(document);
  for (const each of BLANKS.keys()) setValue(each, value(each.name));
  for (const box of $$(".image-input[data-flag]", form)) showImageInput(box, draft[box.dataset.flag.split(" ")[0]]);
  const on = switches();
  for (const part of $$("[data-needs]", form)) {
    part.hidden = (part.control ?? part).disabled = !on[part.dataset.needs];
  }
  const sections = {
    start: on.start,
    loras: draft.lora.length,
    references: hasAdapters() || draft["ref-image"].length,
    control: draft.controls.length,
    repair: draft.repairs.length,
    background: value("remove-background"),
    explore: draft.vary.length || Number(value("subseed-strength")),
    enlarge: on.hires || on.tiles || on.upscaler,
  };
  for (const [id, active] of Object.entries(sections)) $(`#${id}`).classList.toggle("active", Boolean(active));
  $("#wildcard").closest("label").hidden = !offered.lists.wildcards?.length;
  $("[data-add=adapters]").hidden ||= !hasAdapters();
  setText($("[data-add=repairs]"), draft.repairs.length ? "Add a second repair" : "Add a repair");
  showBlanks();
  showCrop(on);
  showCarried();
  showMaps();
}

function showList(list) {
  const name = list.dataset.rows;
  const add = $(`[data-add=${name}]`);
  showRows(list, `#${name}-template`, draft[name], identity, (row, item) => {
    showChoices(row);
    for (const each of $$("[data-key]", row)) {
      setValue(each, item[each.dataset.key] ?? "");
      each.oninput = () => (item[each.dataset.key] = valueOf(each));
    }
    if (name === "lora") $(".further", row).hidden = !("text_weight" in item || "rank" in item);
    if (name === "controls") {
      $(".thresholds", row).hidden = item.kind !== "canny";
      $(".union", row).hidden = !item.type && !UNION.test(item.model);
    }
    if (item.pictures) showImageInput($(".image-input", row), item.pictures);
    if (name === "vary") {
      const { example = "", names } = $("select", row).selectedOptions[0].dataset;
      $("input", row).placeholder = offered.lists[names]?.slice(0, 3).join(", ") ?? example;
    }
    $(":scope > .remove", row).onclick = () => {
      undoable(`${ROW_NAMES[name]} was removed.`, () => draft[name].splice(draft[name].indexOf(item), 1));
      (add.hidden ? $("summary", list.closest("details")) : add).focus();
    };
  });
  add.hidden = draft[name].length >= Number(list.dataset.most);
}

// The size that the form gives a start picture by a name, such as a sheet of paper's or 16:9.
function namedSize(start) {
  if (start && SHAPES.has(value("outpaint")) && switches().outpaint) return extendedSize(value("outpaint"), start);
  return start && PRINT_SIZES.has(value("tiled")) && printSize(value("tiled"), start);
}

function showBlanks() {
  const { defaults } = offered;
  for (const [each, blank] of BLANKS) {
    const own = each.name in draft.carried ? undefined : defaults[each.name];
    if (each.options) setText(each.options[0], own === undefined ? blank : `${own} (default)`);
    else each.placeholder = own ?? blank;
  }
  field("prompt").placeholder = blankPrompt() || "What the result should show (optional)";
  if (value("tiled") && !chosen("hires-scale")) field("strength").placeholder = TILE_STRENGTH;
  const named = namedSize(draft["init-img"][0]);
  for (const side of ["width", "height"]) {
    field(side).disabled = Boolean(named);
    if (named) field(side).value = named[side];
    else if (shaper()) field(side).placeholder = "automatic";
  }
}

// Shows a note if a picture will be cropped.
function showCrop({ mask, outpaint, redraw }) {
  const typed = !field("width").disabled && value("width") > 0 && value("height") > 0;
  const starts = draft["init-img"];
  const regionOnly = mask && value("only-masked") === "true"; // the size is then that of the region
  const size = typed && !regionOnly ? { width: value("width"), height: value("height") } : null;
  const ownShapes = starts.length ? starts : draft["ref-image"].slice(0, 1);
  const shapes = size ? [size] : ownShapes;
  const pictures = [...(size && redraw && !outpaint ? starts : []), ...controlPictures()];
  const pairs = shapes.flatMap((each) => pictures.map((picture) => [each, picture]));
  const [shape, cropped] = pairs.find((pair) => crops(...pair)) ?? [];
  $("#crop").hidden = !cropped;
  $("#keep-shape").hidden = !size;
  $("#extend").hidden = mask || !starts.includes(cropped);
  if (cropped) setText($("#crop span"), `“${cropped.name}” is ${dimensions(cropped)}, and will be cropped to fit ${dimensions(shape)}.`);
}

function shownValue(given) {
  if (typeof given === "boolean") return given ? "on" : "off";
  return given === "" || given === null ? "none" : given;
}

function showCarried() {
  const carried = Object.entries(draft.carried).filter(([flag]) => !value(flag) && !(flag === "prompt" && !usualPrompt()));
  $("#carried").hidden = !carried.length;
  const list = carried.map(([flag, given]) => `${FIELDS[flag]?.label ?? flag}: ${shownValue(given)}`).join(", ");
  setText($("#carried span"), `Also from the picture: ${list}.`);
}
