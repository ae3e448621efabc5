// Starts the page, and keeps asking the server for its state.

import { setUpCatalogue, showDownload, showDownloadSilent, showOffer } from "./catalogue.js";
import { forgetChoices } from "./choices.js";
import { showClusterSilent, showDevices } from "./cluster.js";
import { $, setUpClicks } from "./dom.js";
import { refreshChoices, setUpForm } from "./form.js";
import { setUpGallery, showGallery } from "./gallery.js";
import { refreshInvited, showInvitedSilent } from "./invitations.js";
import { clearPassingProblem, showLateWarnings } from "./messages.js";
import { showNotices, showQueue, showQueueSilent } from "./queue.js";
import { abandonCalls, ask, whenQueued } from "./server.js";
import { showStage, showStageSilent } from "./stage.js";

const BUSY_MS = 300;
const IDLE_MS = 2000;
const SILENCE_MS = 7000; // a frozen server keeps its connections open, and only time tells
const SECOND_CHANCE_MS = 2000; // for the state, after a listing has had all that time
let timedOut = false;
let last = null; // the latest state that the server sent
let wake = () => {};
let woken = false;

function refresh() {
  woken = true;
  wake();
}

const online = (state) => state.workers.filter((worker) => worker.online).length;

async function update() {
  const signal = AbortSignal.timeout(SILENCE_MS);
  const patience = timedOut ? AbortSignal.timeout(SECOND_CHANCE_MS) : signal;
  timedOut = false;
  const state = await ask("page/state", "GET", undefined, patience);
  $("#offline").hidden = true;
  if (!last || state.jobs.length < last.jobs.length || online(state) > online(last)) clearPassingProblem();
  last = state;
  showDownload(state);
  refreshChoices().then(showOffer);
  showGallery(state);
  showNotices(state, refresh);
  showLateWarnings(state.warnings);
  showQueue(state, refresh);
  showDevices(state);
  showStage(state.jobs, state.newest);
  await refreshInvited(signal);
  timedOut = signal.aborted;
  const downloading = ["running", "cancelling"].includes(state.download?.state);
  return state.jobs.length > 0 || downloading || state.indexing || state.redo?.running || timedOut;
}

function showSilence() {
  $("#offline").hidden = false;
  showQueueSilent();
  showClusterSilent();
  showInvitedSilent();
  showDownloadSilent();
  showStageSilent();
  abandonCalls();
  forgetChoices();
  last = null;
  return false;
}

// What else sticks to the top of the screen goes under the banner, and what is scrolled to goes under both.
for (const id of ["banner", "go"]) {
  const measure = ([{ target }]) => document.documentElement.style.setProperty(`--${id}`, `${target.offsetHeight}px`);
  new ResizeObserver(measure).observe($(`#${id}`));
}
setUpClicks();
setUpCatalogue(refresh);
setUpForm();
setUpGallery(refresh);
whenQueued(refresh);
document.addEventListener("visibilitychange", refresh);
window.addEventListener("focus", forgetChoices);

for (;;) {
  woken = false;
  const busy = !document.hidden && (await update().catch(showSilence));
  if (!woken) await new Promise((resolve) => setTimeout((wake = resolve), busy ? BUSY_MS : IDLE_MS));
}
