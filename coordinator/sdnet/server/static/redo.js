// The bar over a farm's folder, which counts the verdicts and has the rejects redrawn.

import { $, $$, counted, setText } from "./dom.js";
import { toggleFilter } from "./filters.js";
import { clearProblem, showProblem } from "./messages.js";
import { place } from "./navigation.js";
import { ask } from "./server.js";

const bar = $("#farm");
const button = $("#redo");
let farm = null;
let redo = null;

const own = () => (redo && redo.folder === farm.id ? redo : null);

function show() {
  bar.hidden = !farm;
  if (!farm) return;
  const { kept, rejected, count } = farm;
  const counts = { kept, rejected, none: count - kept - rejected };
  for (const chip of $$("[data-verdict]", bar)) {
    const { verdict } = chip.dataset;
    setText(chip, `${counts[verdict].toLocaleString("en")} ${verdict === "none" ? "unmarked" : verdict}`);
    chip.ariaPressed = place.filters.verdict === verdict;
  }
  const { running = false, done = 0, total = 0, message = "", failed = false } = own() ?? {};
  // One button starts and stops it, so that the focus stays.
  setText(button, running ? "Stop" : `Redraw ${counted(rejected, "reject")}`);
  button.ariaDisabled = !running && !rejected;
  button.classList.toggle("primary", !running && rejected > 0);
  setText($("#redo-status"), running ? `${done} of ${total} redrawn…` : message);
  $("#redo-status").className = failed ? "problem" : "quiet";
  Object.assign($("progress", bar), { hidden: !running, max: total || 1, value: done });
}

export function showFarm(folders) {
  const { folder, deleted } = place.filters;
  farm = !deleted && folders.find(({ id, is_farm: isFarm }) => isFarm && id === folder);
  show();
}

export function showRedo(state) {
  redo = state;
  show();
}

// `wake` asks the server for its state at once.
export function setUpRedo(wake) {
  for (const chip of $$("[data-verdict]", bar)) chip.onclick = () => toggleFilter("verdict", chip.dataset.verdict);
  button.onclick = async () => {
    if (button.ariaBusy === "true" || button.ariaDisabled === "true") return;
    clearProblem();
    button.ariaBusy = true;
    try {
      showRedo(await ask(`page/gallery/folders/${farm.id}/redo`, own()?.running ? "DELETE" : "POST"));
    } catch (error) {
      showProblem(error, bar);
    }
    button.ariaBusy = false;
    wake();
  };
}
