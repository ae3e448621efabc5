// The prompt and its controls.

import { $, ask, showProblem } from "./common.js";

const form = $("#form");
const field = form.elements;
const STORE = "sdnet.form.1";

export async function setUpForm(onSubmitted) {
  form.onsubmit = async (event) => {
    event.preventDefault();
    showProblem(null);
    $("#draw").disabled = true;
    try {
      const body = await request();
      onSubmitted((await ask(body.init_images ? "page/img2img" : "page/txt2img", "POST", body)).id);
    } catch (error) {
      showProblem(error);
    }
    $("#draw").disabled = false;
  };
  // Not `onkeydown`: such a handler cancels the key by returning false.
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault(); // or a one-line field would submit a second time
    $("#draw").click();
  });
  // A browser cannot point at a bad value inside a closed section.
  form.addEventListener("invalid", (event) => event.target.closest("details")?.setAttribute("open", ""), true);
  for (const input of form.querySelectorAll("[type=file]")) addClearButton(input);
  $("#settings").open = matchMedia("(min-width: 720px)").matches;

  const [defaults, models, samplers, schedules, controlNets] = await Promise.all(
    ["page/defaults", "sdapi/v1/sd-models", "sdapi/v1/samplers", "sdapi/v1/schedulers", "controlnet/model_list"].map(
      (path) => ask(path).catch((error) => (path === "page/defaults" ? showProblem(error) : Promise.reject(error))),
    ),
  );
  offer(field.model, models.map((model) => model.title));
  offer(field.sampler_name, samplers.map((sampler) => sampler.name));
  offer(field.scheduler, schedules.map((schedule) => schedule.label));
  offer(field.control_model, controlNets.model_list);
  const { prompt, ...saved } = recall();
  fill({ ...defaults, ...(models.some((model) => model.title === saved.model) && saved) });
  field.prompt.value ||= prompt ?? "";
  form.oninput = changed;
  field.sampler_name.onchange = () => {
    field.scheduler.value = "Automatic";
    changed();
  };
  field.model.onchange = () =>
    ask(`page/defaults?model=${encodeURIComponent(field.model.value)}`).then((own) => {
      showProblem(null);
      fill(own);
      changed();
    }, showProblem);
  showSwitches();
  $("#draw").disabled = false;
}

export function useSettings(parameters) {
  const [width, height] = (parameters.Size ?? "").split("x");
  fill({
    prompt: parameters.Prompt,
    negative_prompt: parameters["Negative prompt"],
    model: parameters.Model,
    steps: parameters.Steps,
    cfg_scale: parameters["CFG scale"],
    sampler_name: parameters.Sampler,
    scheduler: parameters["Schedule type"],
    seed: parameters.Seed,
    hr_scale: parameters["Hires upscale"] ?? "",
    hr_strength: parameters["Hires upscale"] && parameters["Denoising strength"],
    width,
    height,
  });
  $("#settings").open = true;
  changed();
  form.scrollIntoView({ block: "start" });
}

export function startFrom(file) {
  const transfer = new DataTransfer();
  transfer.items.add(file);
  field.init.files = transfer.files;
  $("#start").open = true;
  changed();
  $("#start").scrollIntoView({ block: "nearest" });
}

async function request() {
  const number = (name) => (field[name].value === "" ? null : Number(field[name].value));
  const body = {
    prompt: field.prompt.value,
    negative_prompt: field.negative_prompt.value,
    sampler_name: field.sampler_name.value,
    scheduler: field.scheduler.value,
    seed: field.seed.value || -1, // as text, because a seed can be too large for a JavaScript number
    override_settings: { sd_model_checkpoint: field.model.value },
  };
  for (const name of ["width", "height", "steps", "cfg_scale", "n_iter"]) body[name] = number(name);
  const [init, mask, hint] = await Promise.all([field.init, field.mask, field.control_image].map((input) => encoded(input.files[0])));
  body.ref_images = await Promise.all([...field.references.files].map(encoded));
  if (mask && !init) throw new Error("A mask needs a picture to start from.");
  if (init && field.hr_scale.value) throw new Error("Hires fix does not apply when starting from a picture.");
  if (init) {
    Object.assign(body, { init_images: [init], mask, denoising_strength: number("strength") });
    Object.assign(body, { resize_mode: 1, inpainting_fill: 1, inpaint_full_res: false });
  } else if (field.hr_scale.value) {
    Object.assign(body, { enable_hr: true, hr_scale: number("hr_scale"), denoising_strength: number("hr_strength") });
  }
  if (hint) {
    const unit = { model: field.control_model.value, module: field.control_module.value };
    body.alwayson_scripts = { controlnet: { args: [{ ...unit, image: hint, weight: number("control_weight") }] } };
  }
  return body;
}

function encoded(file) {
  return new Promise((resolve, reject) => {
    if (!file) return resolve(null);
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read; choose it again.`));
    reader.readAsDataURL(file);
  });
}

function offer(select, names) {
  select.replaceChildren(...names.map((name) => new Option(name, name)));
}

function fill(values) {
  for (const [name, value] of Object.entries(values)) {
    const input = field[name];
    const offered = !input?.options || [...input.options].some((option) => option.value === value);
    if (input && value != null && offered) input.value = value;
  }
}

function addClearButton(input) {
  const button = Object.assign(document.createElement("button"), { type: "button", className: "clear", hidden: true });
  button.textContent = "Remove";
  button.onclick = () => {
    input.value = "";
    changed();
  };
  input.after(button);
}

function showSwitches() {
  for (const input of form.querySelectorAll("[type=file]")) input.nextSibling.hidden = !input.files.length;
  $("#start").classList.toggle("active", field.init.files.length > 0);
  $("#references").classList.toggle("active", field.references.files.length > 0);
  $("#control").classList.toggle("active", field.control_image.files.length > 0);
  $("#hires").classList.toggle("active", field.hr_scale.value !== "");
}

function changed() {
  showSwitches();
  const typed = [...new FormData(form)].filter(([, value]) => typeof value === "string");
  try {
    localStorage.setItem(STORE, JSON.stringify(Object.fromEntries(typed)));
  } catch {
    // Storage is switched off. The form then starts afresh each time.
  }
}

function recall() {
  try {
    return JSON.parse(localStorage.getItem(STORE)) ?? {};
  } catch {
    return {};
  }
}
