// The map of modules on devices.

import { $, $$, byteSize, counted, showRows } from "./dom.js";
import { isWanted } from "./queue.js";

const MODULES = { clip: "Text encoder", unet: "Denoiser", vae: "VAE", clip_vision: "Image encoder", upscaler: "Upscaler" };
const KINDS = { cpu: "CPU", cuda: "CUDA", opencl: "OpenCL", webgpu: "WebGPU" };

const rate = (flops) => (flops >= 1e12 ? `${(flops / 1e12).toFixed(1)} TFLOP/s` : `${Math.ceil(flops / 1e9)} GFLOP/s`);
const pace = (seconds) => (seconds >= 1 ? `${seconds.toFixed(1)} s/step` : `${Math.round(seconds * 1000)} ms/step`);

// While the server is silent, the last known state must not look as if it were current.
export function showClusterSilent() {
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
  const wanted = jobs.filter(isWanted).length;
  $("#summary").textContent = `${counted(online, "device")} · ${wanted ? counted(wanted, "job") : "idle"}`;
}
