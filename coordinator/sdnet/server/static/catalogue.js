// "Get a model": the catalogue, what the server proposes for an entry, and the one download that it runs.

import { forgetChoices, offered } from "./choices.js";
import { $, $$, byteSize, setText, showRows } from "./dom.js";
import { draft, onChange, undoable } from "./draft.js";
import { retryMaps } from "./maps.js";
import { clearDownloadOffer, clearProblem, showProblem } from "./messages.js";
import { ask } from "./server.js";

const FEATURED = 3; // entries that a page with no model shows at once
const OWN_DOWNLOAD = "sdnet.download"; // in the tab's session storage, so that a reload does not forget it
const ASKING = "Asking what it needs, and what your devices hold…";
const dialog = $("#catalogue");
const card = $("#download");
const quants = $("#proposal-quant");
let entries = null;
let chosen = null; // the entry that the dialog shows
let proposal = null;
let asking = null; // aborts the call for a proposal, while one is awaited
let download = null;
let refresh = () => {};

async function loadEntries() {
  entries = await ask("page/catalogue");
  for (const list of $$("[data-kind]", dialog)) {
    const ofKind = entries.filter((entry) => entry.kind === list.dataset.kind);
    showRows($("ul", list), "#entry-template", ofKind, (entry) => entry.name, showEntry);
    list.hidden = !ofKind.length;
  }
  showRows($("#no-model ul"), "#entry-template", entries.slice(0, FEATURED), (entry) => entry.name, showEntry);
}

function showEntry(row, entry) {
  setText($(".name", row), entry.title);
  setText($(".about", row), entry.about);
  setText($(".licence", row), `${entry.size} · ${entry.licence}`);
  $(".present", row).hidden = !entry.present;
  $("button", row).onclick = () => propose(entry);
}

function showLicence(link, { licence, page }) {
  setText(link, licence || "see its page");
  link.href = page;
}

function stopAsking() {
  asking?.abort();
  asking = null;
}

function showStep(entry) {
  clearProblem();
  chosen = entry;
  proposal = null;
  stopAsking();
  $("#entries").hidden = Boolean(entry);
  $("#proposal").hidden = $("#catalogue-back").hidden = !entry;
  $("#proposal-go").hidden = $("#proposal-retry").hidden = true;
  setText($("#catalogue-title"), entry?.title ?? "Get a model");
  if (!dialog.open) dialog.showModal();
}

async function openCatalogue() {
  const last = dialog.open && chosen;
  showStep(null);
  await loadEntries().catch((error) => showProblem(error, $("#entries")));
  const rows = $$("li", $("#entries"));
  if (!chosen) $("button", rows.find((row) => row.dataset.row === last?.name) ?? dialog).focus();
}

// Opens the entry that an error has asked for.
async function openEntry(name) {
  $("dialog[open]")?.close();
  await openCatalogue();
  const entry = entries?.find((each) => each.name === name);
  if (entry && dialog.open) propose(entry);
}

async function propose(entry, quant = "") {
  showStep(entry);
  asking = new AbortController();
  const { signal } = asking;
  $("#proposal-retry").onclick = () => propose(entry, quant);
  setText($("#proposal-about"), entry.about);
  showLicence($("#proposal-licence"), entry);
  setText($("#proposal-status"), ASKING);
  $("#proposal-details").hidden = true;
  if (!quant) {
    quants.closest("label").hidden = true;
    $("#catalogue-title").focus();
  }
  try {
    showProposal(await ask(`page/catalogue/${entry.name}`, "POST", { quant }, signal));
  } catch (error) {
    if (signal.aborted) return;
    setText($("#proposal-status"), "");
    showProblem(error, $("#proposal"));
    $("#proposal-retry").hidden = false;
  }
  asking = null;
}

function showProposal(answer) {
  proposal = answer;
  const { bytes, files, reasons } = proposal;
  if (quants.closest("label").hidden) {
    const label = (name) => (name === proposal.quant ? `${name} (recommended)` : name);
    quants.replaceChildren(...proposal.quants.map((name) => new Option(label(name), name)));
    quants.value = proposal.quant;
    quants.closest("label").hidden = proposal.quants.length < 2;
  }
  showRows($("#proposal-reasons"), "#line-template", [...new Set(reasons)], String, setText);
  showRows($("#proposal-files"), "#file-template", files, (file) => file.name, (row, file) => {
    setText($(".name", row), `${file.role}: ${file.name}${file.licence && ` (${file.licence})`}`);
    setText($(".size", row), file.present ? "already here" : byteSize(file.size));
  });
  const complete = files.every((file) => file.present);
  setText($("#proposal-status"), complete ? "The server has all its files." : `The server will download ${byteSize(bytes)}.`);
  $("#proposal-details").hidden = false;
  $("#proposal-reasons").classList.toggle("note", !proposal.fits);
  setText($("#proposal-go"), complete ? "Use it" : `Download ${byteSize(bytes)}`);
  $(proposal.problem ? "#proposal-retry" : "#proposal-go").hidden = false;
  if (proposal.problem) showProblem(new Error(proposal.problem), $("#proposal"));
}

// Storage may be switched off. The model is then selected with "Use it".
function ownDownload(action) {
  try {
    return action(sessionStorage);
  } catch {
    return null;
  }
}

// Starts or resumes a download, and says whether it runs. An error is shown after `place`.
async function start(id, place) {
  clearProblem();
  try {
    await ask(`page/downloads/${id}`, "PUT");
  } catch (error) {
    showProblem(error, place);
    return false;
  }
  ownDownload((storage) => storage.setItem(OWN_DOWNLOAD, id));
  refresh();
  return true;
}

function change(path, method) {
  clearProblem();
  ask(`page/downloads/${download.id}${path}`, method).then(refresh, (error) => showProblem(error, $(".actions", card)));
}

function select({ name, title }) {
  if (draft.values.model !== name) undoable(`Model was set to ${title}.`, () => (draft.values.model = name));
}

const WHERE = {
  model: "Choose it as Model, under Settings.",
  upscaler: "Press Upscale beside a picture to use it.",
  LoRA: "Add it under LoRAs.",
  ControlNet: "Add it under ControlNet.",
  detector: "It is used wherever the form needs it.",
};

const isSelected = () => download.kind === "model" && draft.values.model === download.name;

function progress({ state, title, kind, done, total, seconds_left: seconds, activity, error }) {
  const amount = `${byteSize(done)} of ${byteSize(total)}`;
  if (state === "done") return `${title} is ready. ${isSelected() ? "Press Draw." : WHERE[kind]}`;
  if (state === "failed") return error;
  if (state === "cancelled") return `Cancelled at ${amount}, which are kept.`;
  if (state === "cancelling") return "Cancelling…";
  const left = seconds === null ? "" : `, about ${Math.ceil(seconds / 60)} min left`;
  return `${amount}${left}${activity ? ` · ${activity}` : ""}`;
}

function showCard() {
  card.hidden = !download;
  if (!download) return;
  const { state } = download;
  const running = state === "running" || state === "cancelling";
  const status = $(".status", card);
  setText($("h2", card), running ? `Downloading ${download.title}` : download.title);
  status.ariaLive = running ? "off" : "polite"; // or a screen reader would read out every megabyte
  setText(status, progress(download));
  status.classList.toggle("problem", state === "failed");
  Object.assign($("progress", card), { hidden: state === "done", max: download.total || 1, value: download.done });
  showLicence($("a", card), download);
  const focused = document.activeElement;
  $("#download-cancel").hidden = !running;
  $("#download-resume").hidden = running || state === "done";
  $("#download-use").hidden = state !== "done" || download.kind !== "model" || isSelected();
  $("#download-dismiss").hidden = running;
  if (focused.hidden && card.contains(focused)) card.focus();
}

// A server with no model has only the demo to offer, and no default.
export function showOffer() {
  const lacking = offered.lists.models?.length === 1 && !offered.defaults.model && !draft.values.model;
  $("#no-model").hidden = !lacking || Boolean(download);
  if (lacking && !entries) {
    entries = [];
    loadEntries().catch(() => (entries = null));
  }
}

export function showDownload(state) {
  const isNews = state.download?.state === "done" && (download?.state !== "done" || download.id !== state.download.id);
  download = state.download;
  if (isNews) {
    forgetChoices();
    clearDownloadOffer();
    retryMaps();
  }
  if (download?.state === "done" && ownDownload((storage) => storage.getItem(OWN_DOWNLOAD)) === download.id) {
    ownDownload((storage) => storage.removeItem(OWN_DOWNLOAD));
    if (download.kind === "model") select(download);
  }
  showCard();
  if (asking) setText($("#proposal-status"), state.proposing ? `${ASKING} (${state.proposing})` : ASKING);
}

// While the server is silent, the last known progress must not look as if it were current.
export function showDownloadSilent() {
  if (download?.state === "running") setText($(".status", card), "no news");
}

// `wake` asks the server for its state at once.
export function setUpCatalogue(wake) {
  refresh = wake;
  onChange(showOffer);
  onChange(showCard);
  for (const button of [...$$("[data-catalogue]"), $("#catalogue-back")]) button.onclick = openCatalogue;
  document.addEventListener("click", ({ target }) => target.dataset.entry && openEntry(target.dataset.entry));
  dialog.onclose = () => {
    stopAsking();
    clearProblem();
  };
  quants.onchange = () => propose(chosen, quants.value);
  $("#proposal-go").onclick = async () => {
    if (!(await start(proposal.id, $("#proposal")))) return;
    dialog.close();
    card.hidden = false;
    card.focus();
  };
  $("#try-demo").onclick = () => {
    select({ name: "demo", title: "demo" });
    $("#draw").focus();
  };
  $("#download-cancel").onclick = () => change("/cancel", "POST");
  $("#download-resume").onclick = () => start(download.id, $(".actions", card));
  $("#download-use").onclick = () => select(download);
  $("#download-dismiss").onclick = () => {
    change("", "DELETE");
    $("header [data-catalogue]").focus();
  };
}
