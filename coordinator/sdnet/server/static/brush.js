// The dialog in which a mask is painted, with a mouse, a pen, a finger or the keys.

import { offered } from "./choices.js";
import { $, chooseFiles } from "./dom.js";
import { changed, draft } from "./draft.js";
import { drawMask, drawStroke, forgetFile, maskOf, maskUrl } from "./mask.js";
import { clearProblem, showProblem } from "./messages.js";
import { ask, upload, uploadUrl } from "./server.js";

const CANVAS_SIDE = 2048;
const SOFT_EDGE = "4"; // a hard one shows as a seam
const PEN_ERASER = 32; // in `buttons`
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const dialog = $("#brush");
const view = $("#brush-view");
const sheet = $("#brush-sheet");
const canvas = $("canvas", sheet);
const cursor = $("#brush-cursor");
const size = $("#brush-size");
const fingers = new Map();
let picture = null;
let erasing = false;
let position = null; // of the brush, in the picture's pixels
let stroke = null; // under way
let painter = null; // the event that began it

export function openBrush(start) {
  picture = start;
  picture.mask ??= [];
  if (!picture.mask.length && !offered.defaults["mask-blur"]) draft.values["mask-blur"] ||= SOFT_EDGE;
  position = [picture.width / 2, picture.height / 2];
  stroke = painter = null;
  fingers.clear();
  cursor.hidden = true;
  $("img", sheet).removeAttribute("src"); // or the last picture shows until this one has come
  $("img", sheet).src = uploadUrl(picture, "view");
  chooseTool(false);
  redraw();
  dialog.showModal();
  zoom = 1;
  resize();
}

function chooseTool(erase) {
  erasing = erase;
  $("#brush-paint").setAttribute("aria-pressed", !erase);
  $("#brush-erase").setAttribute("aria-pressed", erase);
}

function showButtons() {
  // The attribute `disabled` would take the focus out of the dialog.
  $("#brush-undo").setAttribute("aria-disabled", !picture.mask.length);
  $("#brush-redo").setAttribute("aria-disabled", !picture.undone?.length);
  $("#brush-clear").setAttribute("aria-disabled", !maskOf(picture));
}

function redraw() {
  drawMask(canvas, picture, CANVAS_SIDE);
  showButtons();
}

function add(edit, target = picture) {
  target.mask.push(edit);
  delete target.undone;
}

function changeMask(change) {
  end();
  change();
  redraw();
  changed();
}

function undo() {
  changeMask(() => picture.mask.length && (picture.undone ??= []).push(picture.mask.pop()));
}

function redo() {
  changeMask(() => picture.undone?.length && picture.mask.push(picture.undone.pop()));
}

// The size is in the screen's pixels, so zooming in gives a finer brush.
const brushWidth = () => Math.max(1, (size.valueAsNumber * picture.width) / sheet.offsetWidth);
const rounded = (value) => Math.round(value * 10) / 10;

function pointOf({ clientX, clientY }) {
  const { left, top, width, height } = sheet.getBoundingClientRect();
  return [((clientX - left) / width) * picture.width, ((clientY - top) / height) * picture.height];
}

function moveCursor(point, shown = true) {
  position = point;
  cursor.hidden = !shown;
  cursor.style.width = cursor.style.height = `${size.value}px`;
  cursor.style.left = `${(100 * point[0]) / picture.width}%`;
  cursor.style.top = `${(100 * point[1]) / picture.height}%`;
}

function begin(event, erase) {
  painter = event;
  stroke = { erase, width: rounded(brushWidth()), points: [position.map(rounded)] };
  drawStroke(canvas, picture, stroke);
}

function extend(point) {
  const [x, y] = stroke.points.at(-1);
  if (Math.hypot(point[0] - x, point[1] - y) < stroke.width / 8) return;
  stroke.points.push(point.map(rounded));
  drawStroke(canvas, picture, stroke, stroke.points.length - 2);
}

function end() {
  if (!stroke) return;
  add(stroke);
  stroke = painter = null;
  showButtons();
  changed();
}

function abandon() {
  stroke = painter = null;
  redraw();
}

// A finger counts towards a pinch wherever it is, so the whole dialog listens.
dialog.onpointerdown = (event) => {
  const touch = event.pointerType === "touch";
  if (touch && painter?.pointerType === "pen") return; // This is the hand that holds the pen.
  if (touch) fingers.set(event.pointerId, [event.clientX, event.clientY]);
  if (painter?.pointerType === "touch") abandon(); // it was the start of a pinch, or a palm
  if (event.target !== sheet || (touch && fingers.size > 1) || !(event.buttons & (1 | PEN_ERASER))) return;
  end();
  sheet.setPointerCapture(event.pointerId);
  moveCursor(pointOf(event), !touch);
  begin(event, erasing || Boolean(event.buttons & PEN_ERASER));
};
dialog.onpointermove = (event) => {
  if (fingers.has(event.pointerId)) {
    const before = [...fingers.values()];
    fingers.set(event.pointerId, [event.clientX, event.clientY]);
    if (fingers.size === 2 && !stroke) pinch(before, [...fingers.values()]);
    if (fingers.size === 1 && !stroke && event.target === view) zoomBy(1, before[0], fingers.get(event.pointerId));
  }
  if (event.pointerType !== "touch" && event.target === sheet) moveCursor(pointOf(event));
  if (event.pointerId !== painter?.pointerId) return;
  for (const each of [...(event.getCoalescedEvents?.() ?? []), event]) extend(pointOf(each));
};
dialog.onpointerup = dialog.onpointercancel = (event) => {
  fingers.delete(event.pointerId);
  if (event.pointerId === painter?.pointerId) end();
};
sheet.onpointerleave = () => (cursor.hidden = true);
// After a quick stroke, Chrome would take the next tap for stopping a fling, and Undo would not be pressed.
view.addEventListener("touchmove", (event) => event.preventDefault());
view.oncontextmenu = (event) => event.preventDefault(); // a finger that rests would open it

sheet.addEventListener("keydown", (event) => {
  const arrow = ARROWS[event.key];
  if (!arrow && event.key !== " ") return;
  event.preventDefault();
  if (!event.shiftKey) end();
  if ((event.shiftKey || !arrow) && !stroke) begin(event, erasing);
  const moved = (side, axis) => Math.min(Math.max(position[axis] + ((arrow?.[axis] ?? 0) * brushWidth()) / 3, 0), side);
  moveCursor([picture.width, picture.height].map(moved));
  cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
  if (stroke) extend(position);
});
dialog.addEventListener("keyup", (event) => painter?.key && !event.shiftKey && end());
dialog.addEventListener("keydown", (event) => {
  const letter = (event.ctrlKey || event.metaKey) && event.key.toLowerCase();
  if (letter === "z" || letter === "y") {
    event.preventDefault();
    if (letter === "z" && !event.shiftKey) undo();
    else redo();
  } else if (event.key === "[" || event.key === "]") {
    size.valueAsNumber += event.key === "[" ? -4 : 4;
    moveCursor(position);
  }
});
dialog.addEventListener("close", () => {
  end();
  clearProblem();
});

export async function loadMask([file]) {
  const target = picture; // the brush may be on another by the time that the upload ends
  try {
    const uploaded = await upload(file);
    await ask(maskUrl(uploaded, target)); // which says so if it cannot be read as a mask
    forgetFile(uploaded, target); // the server may have deleted it before
    changeMask(() => add({ file: uploaded }, target));
  } catch (error) {
    showProblem(error, $("#brush-actions"));
  }
}

size.oninput = () => moveCursor(position);
size.onchange = () => (cursor.hidden = true);
$("#brush-paint").onclick = () => chooseTool(false);
$("#brush-erase").onclick = () => chooseTool(true);
$("#brush-undo").onclick = undo;
$("#brush-redo").onclick = redo;
$("#brush-clear").onclick = () => maskOf(picture) && changeMask(() => add({ clear: true }));
$("#brush-load").onclick = () => chooseFiles(false, loadMask);

// Zooming sizes the picture within its scrolling view.

const MAX_ZOOM = 16;
let zoom = 1;

function resize() {
  if (!picture) return;
  const scale = zoom * Math.min(view.offsetWidth / picture.width, view.offsetHeight / picture.height);
  sheet.style.width = `${Math.floor(picture.width * scale)}px`;
  sheet.style.height = `${Math.floor(picture.height * scale)}px`;
}

function centre() {
  const { left, top, width, height } = view.getBoundingClientRect();
  return [left + width / 2, top + height / 2];
}

// The part of the picture that was at `from` on the screen ends up at `to`.
function zoomBy(factor, from = centre(), to = from) {
  const before = sheet.getBoundingClientRect();
  zoom = Math.min(Math.max(zoom * factor, 1), MAX_ZOOM);
  resize();
  const after = sheet.getBoundingClientRect();
  view.scrollLeft += after.left + ((from[0] - before.left) * after.width) / before.width - to[0];
  view.scrollTop += after.top + ((from[1] - before.top) * after.height) / before.height - to[1];
}

// Each argument holds the positions of two fingers.
function pinch(before, after) {
  const span = ([a, b]) => Math.hypot(a[0] - b[0], a[1] - b[1]) || 1;
  const middle = ([a, b]) => [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2];
  zoomBy(span(after) / span(before), middle(before), middle(after));
}

new ResizeObserver(resize).observe(view);
view.addEventListener("wheel", (event) => {
  if (!event.ctrlKey) return; // a touchpad's pinch has it too
  event.preventDefault();
  zoomBy(2 ** (-Math.max(-30, Math.min(event.deltaY, 30)) / 60), [event.clientX, event.clientY]);
});
$("#brush-in").onclick = () => zoomBy(2);
$("#brush-out").onclick = () => zoomBy(1 / 2);
