// Asks the server for its state, and shows the picture that is being drawn or else the newest.

import { showDevices, showQueue, status } from "./cluster.js";
import { $, ask, showProblem, url } from "./common.js";
import { setUpForm } from "./form.js";
import { describe, pictureUrl, refreshGallery, view } from "./gallery.js";

const BUSY_MS = 300;
const IDLE_MS = 2000;
const image = $("#stage-image");
const mine = new Set();
let galleryChanges = null;
let newest = null;
let onStage = null; // a picture's name, or a job and its step
let wake = () => {};
let woken = false;

function refresh() {
  woken = true;
  wake();
}

function putOnStage(key, source, preview) {
  if (image.src.startsWith("blob:")) URL.revokeObjectURL(image.src);
  onStage = key;
  if (source) image.src = source;
  image.hidden = !source;
  image.classList.toggle("preview", preview);
  $("#stage-empty").hidden = Boolean(source);
}

async function showStage({ jobs }) {
  const running = jobs.filter((job) => job.state !== "queued");
  const job = running.find((each) => mine.has(each.id)) ?? running[0];
  Object.assign($("#stage-progress"), { hidden: !job, max: job?.steps || 1, value: job?.step ?? 0 });
  if (job) {
    $("#stage-caption").textContent = image.alt = `${status(job)}: ${job.prompt}`;
    const key = `${job.id}:${job.step}`;
    const response = key !== onStage && (await fetch(url(`page/jobs/${job.id}/preview`)));
    if (response.status === 200) putOnStage(key, URL.createObjectURL(await response.blob()), true);
    else if (onStage === newest) onStage = null; // so that its caption comes back
  } else if (onStage !== newest) {
    putOnStage(newest, newest && pictureUrl(newest), false);
    const { parameters } = newest ? await describe(newest).catch(() => ({})) : {};
    image.alt = parameters?.Prompt ?? "";
    $("#stage-caption").textContent = parameters?.Seed ? `${parameters.Prompt} · seed ${parameters.Seed}` : "";
  }
}

async function update() {
  const state = await ask("page/state");
  if (state.gallery !== galleryChanges) {
    newest = await refreshGallery();
    galleryChanges = state.gallery;
  }
  $("#summary").classList.remove("offline");
  showQueue(state, refresh);
  showDevices(state);
  await showStage(state);
  return state.jobs.length > 0;
}

function showOffline() {
  $("#summary").textContent = "The server does not answer. Trying again…";
  $("#summary").classList.add("offline");
  galleryChanges = null; // it may come back with another count
  return false;
}

image.addEventListener("click", () => {
  if (newest && !image.classList.contains("preview")) view(newest).catch(showProblem);
});
document.addEventListener("visibilitychange", refresh);
setUpForm((id) => {
  mine.add(id);
  refresh();
  $("#stage").scrollIntoView({ block: "nearest", behavior: "smooth" });
}).catch(showProblem);

for (;;) {
  woken = false;
  const busy = !document.hidden && (await update().catch(showOffline));
  if (!woken) await new Promise((resolve) => setTimeout((wake = resolve), busy ? BUSY_MS : IDLE_MS));
}
