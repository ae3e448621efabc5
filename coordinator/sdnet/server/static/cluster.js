// The queue, and the map of modules on devices.

import { $, ask, counted, showProblem, showRows } from "./common.js";

const MODULES = { clip: "CLIP", unet: "UNet", vae: "VAE" };
const KINDS = { cpu: "CPU", cuda: "CUDA", opencl: "OpenCL" };

const size = (bytes) => (bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`);
const rate = (flops) => (flops >= 1e12 ? `${(flops / 1e12).toFixed(1)} TFLOP/s` : `${Math.ceil(flops / 1e9)} GFLOP/s`);
const pace = (seconds) => (seconds >= 1 ? `${seconds.toFixed(1)} s/step` : `${Math.round(seconds * 1000)} ms/step`);

export function status(job) {
  if (job.error) return job.error;
  if (job.state === "queued") return "waiting";
  const where = job.workers.length ? ` on ${job.workers.join(", ")}` : "";
  if (job.step === 0) return `loading${where}`;
  return job.step < job.steps ? `step ${job.step} of ${job.steps}${where}` : "finishing";
}

export function showQueue({ jobs, failures }, refresh) {
  const rows = [...jobs.filter((job) => !failures.some((failure) => failure.id === job.id)), ...failures];
  showRows($("#queue"), "#job-template", rows, (job) => job.id, (row, job) => {
    row.classList.toggle("failed", Boolean(job.error));
    $(".prompt", row).textContent = job.prompt || "(no prompt)";
    $(".status", row).textContent = status(job);
    Object.assign($("progress", row), { hidden: job.state !== "running", max: job.steps || 1, value: job.step ?? 0 });
    const button = $("button", row);
    button.title = button.ariaLabel = job.error ? "Dismiss" : "Cancel";
    button.onclick = () => ask(`page/jobs/${job.id}`, "DELETE").then(refresh, showProblem);
  });
}

export function showDevices({ workers, jobs }) {
  showRows($("#devices"), "#device-template", workers, (worker) => worker.name, (row, worker) => {
    row.classList.toggle("offline", !worker.online);
    row.classList.toggle("working", worker.job !== null);
    $(".name", row).textContent = worker.name;
    $(".kind", row).textContent = worker.online ? (KINDS[worker.kind] ?? worker.kind) : "offline";
    Object.assign($(".model", row), { textContent: worker.device, title: worker.device });
    showRows($(".modules", row), "#module-template", worker.modules, (name) => name, (chip, name) => {
      const module = MODULES[name] ?? name.replace("controlnet", "ControlNet ").trim();
      chip.textContent = worker.parts?.[name] ? `${module}: ${worker.parts[name]}` : module;
    });
    Object.assign($(".memory", row), { max: worker.budget_bytes || 1, value: worker.memory_bytes });
    $(".held", row).textContent = worker.budget_bytes ? `${size(worker.memory_bytes)} of ${size(worker.budget_bytes)}` : "";
    const speeds = [worker.step_seconds && pace(worker.step_seconds), worker.flops && rate(worker.flops)];
    $(".speed", row).textContent = speeds.filter(Boolean).join(" · ");
  });
  const online = workers.filter((worker) => worker.online).length;
  $("#summary").textContent = `${counted(online, "device")} · ${jobs.length ? counted(jobs.length, "job") : "idle"}`;
}
