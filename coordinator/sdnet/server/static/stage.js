// The stage, which shows the picture being drawn or else the newest.

import { showActions } from "./actions.js";
import { status, title } from "./cluster.js";
import { $ } from "./dom.js";
import { view } from "./gallery.js";
import { clearProblem, showProblem } from "./messages.js";
import { describe, ownJobs, pictureUrl, url } from "./server.js";
import { dimensions } from "./sizes.js";

const image = $("#stage-image");
const actions = $("#stage-actions");
const caption = $("#stage-caption");
let onStage = null; // a picture's name, or a job and its step
let fetching = false;

function put(source, preview) {
  if (image.src.startsWith("blob:")) URL.revokeObjectURL(image.src);
  if (source) image.src = source;
  image.hidden = !source;
  image.classList.toggle("preview", preview);
  image.classList.remove("transparent");
  $("#stage-empty").hidden = Boolean(source);
}

async function showPreview(job) {
  const key = `${job.id}:${job.step}`;
  caption.textContent = image.alt = `${status(job)}: ${title(job)}`;
  if (key === onStage) return;
  onStage = key;
  if (fetching) return;
  fetching = true;
  try {
    const response = await fetch(url(`page/jobs/${job.id}/preview`));
    const preview = response.status === 200 && (await response.blob());
    if (preview && onStage?.startsWith(`${job.id}:`)) put(URL.createObjectURL(preview), true);
  } catch {
    // The next step brings another.
  }
  fetching = false;
}

async function showPicture(name) {
  onStage = name;
  put(name && `${pictureUrl(name)}/view`, false);
  caption.textContent = image.alt = "";
  if ($("#stage .problem")) clearProblem();
  if (!name) return;
  showActions(actions, name);
  const about = await describe(name).catch(() => null);
  if (!about || onStage !== name) return;
  showActions(actions, name, about);
  const { Prompt: prompt = "", Seed: seed } = about.parameters;
  image.alt = prompt;
  image.classList.toggle("transparent", about.transparent);
  caption.textContent = [dimensions(about), seed && `seed ${seed}`, prompt].filter(Boolean).join(" · ");
}

export function showStage(jobs, newest) {
  const running = jobs.filter((job) => job.state !== "queued");
  const job = running.find((each) => ownJobs.has(each.id)) ?? running[0];
  Object.assign($("#stage-progress"), { hidden: !job, max: job?.steps || 1, value: job?.step ?? 0 });
  actions.classList.toggle("absent", Boolean(job) || !newest);
  if (job) showPreview(job);
  else if (onStage !== newest) showPicture(newest);
}

export function showStageSilent() {
  if ($("#stage-progress").hidden) return;
  $("#stage-progress").hidden = true;
  caption.textContent = "No news from the server.";
}

image.onclick = () => !actions.matches(".absent") && view(onStage).catch((error) => showProblem(error, actions));
