// The stage, which shows the newest picture, and the preview of the one that is being drawn.

import { showActions } from "./actions.js";
import { $, counted, keepingFocus, setText } from "./dom.js";
import { view } from "./gallery.js";
import { clearProblem, showProblem } from "./messages.js";
import { isWanted, progress, title } from "./queue.js";
import { describe, ownJobs, pictureUrl, url } from "./server.js";
import { dimensions } from "./sizes.js";

const image = $("#stage-image");
const actions = $("#stage-actions");
const caption = $("#stage-caption");
const inset = $("#stage-job");
const preview = $("#stage-preview");
let onStage = null; // the finished picture's key
let followed = null; // the job that the inset shows
let previewedStep = 0;
let enlarged = false; // whether the user has asked for the preview in the picture's place
let fetching = false;

function putPreview(blob) {
  URL.revokeObjectURL(preview.src);
  preview.hidden = !blob;
  if (blob) preview.src = URL.createObjectURL(blob);
}

async function fetchPreview(job) {
  if (fetching || job.step === previewedStep) return;
  previewedStep = job.step;
  fetching = true;
  try {
    const response = await fetch(url(`page/jobs/${job.id}/preview`));
    const blob = response.status === 200 && (await response.blob());
    if (blob && followed?.id === job.id) putPreview(blob);
  } catch {
    // The next step brings another.
  }
  fetching = false;
}

function showInset() {
  keepingFocus(() => (inset.hidden = !followed), () => [$("a", actions), $("#draw")]);
  inset.disabled = !onStage;
  inset.ariaPressed = enlarged;
  inset.classList.toggle("large", enlarged || !onStage);
}

function showJob(job, others) {
  if (job?.id !== followed?.id) {
    putPreview(null);
    previewedStep = 0;
  }
  followed = job;
  enlarged &&= Boolean(job);
  Object.assign($("#stage-progress"), { hidden: !job, max: job?.steps || 1, value: job?.step ?? 0 });
  if (!job) return;
  setText($("#stage-status"), progress(job) + (others ? `\n${counted(others, "more job")}` : ""));
  preview.alt = `Preview of ${title(job)}`;
  fetchPreview(job);
}

async function showPicture(key) {
  onStage = key;
  enlarged = false;
  if (key) image.src = `${pictureUrl(key)}/view`;
  image.hidden = !key;
  image.classList.remove("transparent");
  $("#stage-empty").hidden = Boolean(key);
  actions.classList.toggle("absent", !key);
  caption.textContent = image.alt = "";
  if ($("#stage .problem")) clearProblem();
  if (!key) return;
  showActions(actions, key);
  const about = await describe(key).catch(() => null);
  if (!about || onStage !== key) return;
  showActions(actions, key, about);
  const { Prompt: prompt = "", Seed: seed } = about.parameters;
  image.alt = prompt;
  image.classList.toggle("transparent", about.transparent);
  caption.textContent = [dimensions(about), seed && `seed ${seed}`, prompt].filter(Boolean).join(" · ");
}

export function showStage(jobs, newest) {
  const wanted = jobs.filter(isWanted);
  const running = wanted.filter((job) => job.state !== "queued");
  if (onStage !== newest) showPicture(newest);
  showJob(running.find((job) => ownJobs.has(job.id)) ?? running[0], wanted.length - 1);
  showInset();
}

export function showStageSilent() {
  $("#stage-progress").hidden = true;
  setText($("#stage-status"), "no news");
}

image.onclick = () => view(onStage).catch((error) => showProblem(error, actions));
inset.onclick = () => {
  enlarged = !enlarged;
  showInset();
};
