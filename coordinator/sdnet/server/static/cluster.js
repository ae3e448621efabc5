// The queue, the server's notices, and the map of modules on devices.

import { $, $$, byteSize, counted, setText, showRows } from "./dom.js";
import { showProblem } from "./messages.js";
import { ask } from "./server.js";

const MODULES = { clip: "Text encoder", unet: "Denoiser", vae: "VAE", clip_vision: "Image encoder", upscaler: "Upscaler" };
const KINDS = { cpu: "CPU", cuda: "CUDA", opencl: "OpenCL", webgpu: "WebGPU" };

const rate = (flops) => (flops >= 1e12 ? `${(flops / 1e12).toFixed(1)} TFLOP/s` : `${Math.ceil(flops / 1e9)} GFLOP/s`);
const pace = (seconds) => (seconds >= 1 ? `${seconds.toFixed(1)} s/step` : `${Math.round(seconds * 1000)} ms/step`);

export const title = (job) => job.prompt || job.activity || "(no prompt)";

export function status(job) {
  if (job.error) return job.error;
  if (job.state === "queued" && job.held) return "waiting until the gallery can be written";
  if (job.state === "queued") return job.restored ? "waiting since before the restart" : "waiting";
  const where = job.workers.length ? ` on ${job.workers.join(", ")}` : "";
  const kept = job.kept && job.kept < job.pictures ? `, ${job.kept} of ${job.pictures} pictures saved` : "";
  if (job.step === 0) return `loading${where}`;
  if (job.step >= job.steps) return "finishing";
  return `${job.upscaling ? "tile" : "step"} ${job.step} of ${job.steps}${where}${kept}`;
}

const dismiss = (id, refresh) => ask(`page/jobs/${id}`, "DELETE").then(refresh, (error) => showProblem(error, $("#queue")));

export function showQueue({ jobs, failures }, refresh) {
  const rows = [...jobs.filter((job) => !failures.some((failure) => failure.id === job.id)), ...failures];
  showRows($("#queue"), "#job-template", rows, (job) => job.id, (row, job) => {
    row.classList.toggle("failed", Boolean(job.error));
    $(".prompt", row).textContent = title(job);
    $(".status", row).textContent = status(job);
    Object.assign($("progress", row), { hidden: job.state !== "running", max: job.steps || 1, value: job.step ?? 0 });
    const button = $("button", row);
    button.title = button.ariaLabel = job.error ? "Dismiss" : "Cancel";
    button.onclick = () => dismiss(job.id, refresh);
  });
}

export function showNotices({ notices }, refresh) {
  showRows($("#notices"), "#notice-template", notices, (notice) => notice.id, (row, notice) => {
    setText($("p", row), notice.text);
    $("button", row).onclick = () => dismiss(notice.id, refresh);
  });
}

// While the server is silent, the last known state must not look as if it were current.
export function showClusterSilent() {
  for (const row of $$(".job:not(.failed)")) {
    $(".status", row).textContent = "no news";
    $("progress", row).hidden = true;
  }
  for (const row of $$(".device")) row.className = "device offline";
  $("#summary").textContent = "Not connected";
}

export function showDevices({ workers, jobs }) {
  showRows($("#devices"), "#device-template", workers, (worker) => worker.name, (row, worker) => {
    row.classList.toggle("offline", !worker.online);
    row.classList.toggle("working", worker.job !== null);
    $(".name", row).textContent = worker.name;
    $(".kind", row).textContent = worker.online ? (KINDS[worker.kind] ?? worker.kind) : "lost";
    Object.assign($(".model", row), { textContent: worker.device, title: worker.device });
    showRows($(".modules", row), "#line-template", worker.modules, (name) => name, (chip, name) => {
      const module = MODULES[name] ?? name.replace("controlnet", "ControlNet ").trim();
      chip.textContent = worker.parts?.[name] ? `${module}: ${worker.parts[name]}` : module;
    });
    Object.assign($(".memory", row), { max: worker.budget_bytes || 1, value: worker.memory_bytes });
    $(".held", row).textContent = worker.budget_bytes ? `${byteSize(worker.memory_bytes)} of ${byteSize(worker.budget_bytes)}` : "";
    const speeds = [worker.step_seconds && pace(worker.step_seconds), worker.flops && rate(worker.flops)];
    $(".speed", row).textContent = speeds.filter(Boolean).join(" · ");
  });
  const online = workers.filter((worker) => worker.online).length;
  $("#summary").textContent = `${counted(online, "device")} · ${jobs.length ? counted(jobs.length, "job") : "idle"}`;
}
