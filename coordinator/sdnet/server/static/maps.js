// Shows what the server finds in the form's pictures before anything is drawn: poses, depth, lines and backgrounds.

import { $, $$, identity, setText, showRows } from "./dom.js";
import { draft } from "./draft.js";
import { filled, framingJob } from "./jobs.js";
import { offerDownload } from "./messages.js";
import { Unavailable, ask, reference, uploadUrl } from "./server.js";
import { dimensions } from "./sizes.js";

const TITLES = { pose: "Pose", depth: "Depth", lineart: "Line art", canny: "Edges", invert: "White lines", mask: "White is repainted" };
const TYPING_MS = 300; // a size that is half typed is not worth a map
const PATIENCE_MS = 800; // a quicker answer, which is often that there is no map, moves nothing on the page
const requests = new WeakMap(); // the latest of each row
let latest = Promise.resolve(); // The server makes one map at a time, so the page asks for one at a time.

export function showMaps() {
  const starts = draft["init-img"];
  const job = framingJob(starts[0]);
  const shaper = !starts.length && !draft["ref-image"].length && draft.controls[0]?.pictures[0];
  $$("#control .maps").forEach((list, index) => {
    const { model, kind, type, thresholds, pictures } = draft.controls[index];
    const unit = filled({ model, kind, type, thresholds });
    const shape = index > 0 && shaper ? reference(shaper) : null;
    const ofOwn = (picture) => ({ of: "control", shape, job: { ...job, controls: [{ ...unit, image: reference(picture) }] } });
    const ofStart = (start) => ({ of: "control", job: { ...framingJob(start), controls: [unit] } });
    if (!model || kind === "none") showList(list, []);
    else if (pictures.length) showList(list, pictures, ofOwn);
    else showList(list, starts, ofStart);
  });
  $$("#references .maps").forEach((list, index) => {
    const picture = draft["ref-image"][index];
    const kinds = draft["ref-image"].map((each) => (each === picture ? each.preprocess : "none"));
    showList(list, picture.preprocess ? [picture] : [], () => ({ of: "reference", index, job: { ...job, "ref-preprocess": kinds } }));
  });
  const masked = job["remove-background"] === "mask" ? starts : [];
  showList($("#background .maps"), masked, (start) => ({ of: "background", job: framingJob(start) }));
}

function showList(list, pictures, requestFor) {
  showRows(list, "#map-template", pictures, identity, (row, picture) => {
    const request = JSON.stringify(requestFor(picture));
    if (request !== requests.get(row)) load(row, request);
  });
}

// A detector that was missing may have come.
export function retryMaps() {
  for (const row of $$(".map.failed")) load(row, requests.get(row));
}

// Every stroke of the brush changes the job, so the maps wait until it is closed.
async function pause() {
  await new Promise((resolve) => setTimeout(resolve, TYPING_MS));
  if ($("#brush").open) await new Promise((resolve) => $("#brush").addEventListener("close", resolve, { once: true }));
}

async function load(row, request) {
  requests.set(row, request);
  const isCurrent = () => row.isConnected && requests.get(row) === request;
  row.ariaBusy = true;
  const waiting = setTimeout(() => isCurrent() && (row.hidden || row.matches(".failed")) && show(row, "Making the map…"), PATIENCE_MS);
  await pause();
  latest = latest.then(() => isCurrent() && ask("page/maps", "POST", JSON.parse(request)).catch((error) => ({ error })));
  const answer = await latest;
  clearTimeout(waiting);
  if (!answer || !isCurrent()) return;
  row.ariaBusy = false;
  if (answer.error) show(row, answer.error.message, answer);
  else if (answer.map) show(row, `${TITLES[answer.kind]}, ${dimensions(answer.map)}`, answer);
  else row.hidden = true;
}

function show(row, text, { map, error } = {}) {
  const status = $(".status", row);
  row.hidden = false;
  row.classList.toggle("failed", Boolean(error));
  setText(status, text);
  if (error?.entry) offerDownload(status, error.entry);
  $(".retry", row).hidden = !(error instanceof Unavailable);
  $(".retry", row).onclick = () => load(row, requests.get(row));
  for (const link of $$("a", row)) link.hidden = !map;
  if (!map) return;
  for (const link of $$("a", row)) link.href = uploadUrl(map, "png");
  Object.assign($("img", row), { src: uploadUrl(map, "thumbnail"), alt: text });
  $(".save", row).download = map.name;
  $(".save", row).ariaLabel = `Save ${map.name}`;
}
