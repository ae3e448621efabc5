// The queue, and the server's notices.

import { $, $$, counted, keepingFocus, setText, showRows } from "./dom.js";
import { showProblem } from "./messages.js";
import { ask, ownJobs } from "./server.js";

const QUEUED_MS = 4000;
const dismissed = new Set(); // Their rows go at once, so that the next click finds the next row.
const announced = new Set(); // of this tab's jobs
let latest = { jobs: [], failures: [], notices: [] };
let hiding = null;

export const title = (job) => job.prompt || job.activity || "(no prompt)";

export function progress(job) {
  if (job.step === 0) return "loading";
  if (job.step >= job.steps) return "finishing";
  return `${job.upscaling ? "tile" : "step"} ${job.step} of ${job.steps}`;
}

function status(job) {
  if (job.error) return job.error;
  if (job.state === "queued" && job.held) return "waiting until the gallery can be written";
  if (job.state === "queued") return job.restored ? "waiting since before the restart" : "waiting";
  if (job.step > 0 && job.step >= job.steps) return progress(job);
  const where = job.workers.length ? ` on ${job.workers.join(", ")}` : "";
  const kept = job.kept && job.kept < job.pictures ? `, ${job.kept} of ${job.pictures} pictures saved` : "";
  return progress(job) + where + kept;
}

// The server lists a cancelled job until its workers have stopped.
export const isWanted = (item) => !dismissed.has(item.id) && item.state !== "cancelled";

async function dismiss(path, items, refresh) {
  for (const { id } of items) dismissed.add(id);
  showQueue(latest, refresh);
  showNotices(latest, refresh);
  try {
    await ask(path, "DELETE");
  } catch (error) {
    for (const { id } of items) dismissed.delete(id);
    showProblem(error, $("#queue"));
  }
  refresh();
}

// On a phone the queue is off screen, and a job that has to wait changes nothing else.
function announce(jobs) {
  const ahead = jobs.findIndex((job) => ownJobs.has(job.id) && !announced.has(job.id));
  for (const { id } of jobs) if (ownJobs.has(id)) announced.add(id);
  if (!jobs.length) setText($("#queued"), "");
  if (ahead < 1) return;
  $("#queued").textContent = `Queued behind ${counted(ahead, "job")}.`;
  clearTimeout(hiding);
  hiding = setTimeout(() => ($("#queued").textContent = ""), QUEUED_MS);
}

export function showQueue(state, refresh) {
  latest = state;
  const failures = state.failures.filter(isWanted);
  const jobs = state.jobs.filter((job) => isWanted(job) && !failures.some((failure) => failure.id === job.id));
  showRows($("#queue"), "#job-template", [...jobs, ...failures], (job) => job.id, (row, job) => {
    row.classList.toggle("failed", Boolean(job.error));
    $(".prompt", row).textContent = title(job);
    $(".status", row).textContent = status(job);
    Object.assign($("progress", row), { hidden: job.state !== "running", max: job.steps || 1, value: job.step ?? 0 });
    const button = $("button", row);
    button.title = button.ariaLabel = job.error ? "Dismiss" : "Cancel";
    button.dataset.once = button.title; // a series of Cancels stops at an error that nobody has read
    button.onclick = () => dismiss(`page/jobs/${job.id}`, [job], refresh);
  });
  keepingFocus(() => ($("#cancel-all").hidden = jobs.length < 2), () => [$("#queue-title")]);
  $("#cancel-all").onclick = () => dismiss("page/jobs", jobs, refresh);
  announce(jobs);
}

export function showNotices({ notices }, refresh) {
  showRows($("#notices"), "#notice-template", notices.filter(isWanted), (notice) => notice.id, (row, notice) => {
    setText($("p", row), notice.text);
    $("button", row).onclick = () => dismiss(`page/jobs/${notice.id}`, [notice], refresh);
  });
}

// While the server is silent, the last known state must not look as if it were current.
export function showQueueSilent() {
  for (const row of $$(".job:not(.failed)")) {
    $(".status", row).textContent = "no news";
    $("progress", row).hidden = true;
  }
}
