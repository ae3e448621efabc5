// What all buttons and dialogs share.

import { $$ } from "./common.js";

const DOUBLE_MS = 500;
const DOUBLE_PIXELS = 16;
let last = null;

// Not every browser counts taps in `detail`. A key gives 0, and no place.
function repeats(event) {
  const near = Math.hypot(event.clientX - last.clientX, event.clientY - last.clientY) < DOUBLE_PIXELS;
  const soon = event.detail > 1 || event.timeStamp - last.timeStamp < DOUBLE_MS;
  return soon && (event.detail ? near : event.target === last.target);
}

// The second half of a double click must not act, even on whatever has moved into the button's place.
function ignoreSecondClick(event) {
  if (last && repeats(event)) {
    event.preventDefault();
    event.stopPropagation();
    last = event;
  } else last = event.target.closest("[data-once]") ? event : null;
}

export function setUpClicks() {
  document.addEventListener("click", ignoreSecondClick, true);
  document.addEventListener("input", () => (last = null));
  for (const dialog of $$("dialog")) {
    for (const button of $$("[data-close]", dialog)) button.onclick = () => dialog.close();
    // On the press, since a stroke or a selection that ends outside also gives a click there.
    dialog.addEventListener("mousedown", ({ target, detail, clientX: x, clientY: y }) => {
      const { left, right, top, bottom } = dialog.getBoundingClientRect();
      if (target === dialog && detail === 1 && (x < left || x > right || y < top || y > bottom)) dialog.close();
    });
  }
}
