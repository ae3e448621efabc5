// What all buttons and dialogs share.

import { $$ } from "./common.js";

const DOUBLE_MS = 500;
const DOUBLE_PIXELS = 16;
let last = null;

// The second half of a double click must not act, even on the button that has moved into the first one's place.
// Not every browser counts taps in `detail`, and a key gives none.
function ignoreSecondClick(event) {
  if (!event.target.closest("[data-once]")) return;
  const near = last && Math.hypot(event.clientX - last.clientX, event.clientY - last.clientY) < DOUBLE_PIXELS;
  if (near && (event.detail > 1 || event.timeStamp - last.timeStamp < DOUBLE_MS)) {
    event.preventDefault();
    event.stopPropagation();
  }
  last = event;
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
