// Sizes the brush's picture within its scrolling view.

import { $ } from "./common.js";

const MOST = 16;
const view = $("#brush-view");
const sheet = $("#brush-sheet");
let picture = null;
let zoom = 1;

function resize() {
  if (!picture) return;
  const scale = zoom * Math.min(view.offsetWidth / picture.width, view.offsetHeight / picture.height);
  sheet.style.width = `${Math.floor(picture.width * scale)}px`;
  sheet.style.height = `${Math.floor(picture.height * scale)}px`;
}

export function fit(shown) {
  picture = shown;
  zoom = 1;
  resize();
}

function centre() {
  const { left, top, width, height } = view.getBoundingClientRect();
  return [left + width / 2, top + height / 2];
}

// The part of the picture that was at `from` on the screen ends up at `to`.
export function zoomBy(factor, from = centre(), to = from) {
  const before = sheet.getBoundingClientRect();
  zoom = Math.min(Math.max(zoom * factor, 1), MOST);
  resize();
  const after = sheet.getBoundingClientRect();
  view.scrollLeft += after.left + ((from[0] - before.left) * after.width) / before.width - to[0];
  view.scrollTop += after.top + ((from[1] - before.top) * after.height) / before.height - to[1];
}

// Two fingers, where they were and where they are.
export function pinch(before, after) {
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
