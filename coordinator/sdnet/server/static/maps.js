// Shows what the server finds in a picture before anything is drawn: a pose, depth, lines, edges or the background.

import { $, $$, identity, setText, showRows } from "./dom.js";
import { offerDownload } from "./messages.js";
import { ask, reference, uploadUrl } from "./server.js";

const TITLES = { pose: "Pose", depth: "Depth", lineart: "Line art", canny: "Edges", invert: "White lines", background: "Background" };
const PATIENCE_MS = 400; // a quicker answer, which is often that there is no map, moves nothing on the page
const requests = new WeakMap(); // the latest of each row
let latest = Promise.resolve(); // The server makes one map at a time, so the page asks for one at a time.

// `wanted` says which map to make of each picture, and is falsy for none.
export function showMaps(list, pictures, wanted) {
  showRows(list, "#map-template", wanted ? pictures : [], identity, (row, picture) => {
    const request = { ...wanted, image: reference(picture) };
    if (JSON.stringify(request) !== JSON.stringify(requests.get(row))) load(row, request);
  });
}

// A detector that was missing may have come, or the server may be back.
export function retryMaps() {
  for (const row of $$(".map.failed")) load(row, requests.get(row));
}

function load(row, request) {
  requests.set(row, request);
  const isCurrent = () => row.isConnected && requests.get(row) === request;
  const waiting = setTimeout(() => isCurrent() && show(row, "Making the map…"), PATIENCE_MS);
  latest = latest.then(async () => {
    const answer = isCurrent() && (await ask("page/maps", "POST", request).catch((error) => ({ error })));
    clearTimeout(waiting);
    if (!isCurrent()) return;
    if (answer.error) show(row, answer.error.message, answer);
    else if (answer.map) show(row, `${TITLES[answer.kind]} of ${request.image.name}`, answer);
    else row.hidden = true;
  });
}

function show(row, text, { map, error } = {}) {
  const status = $(".status", row);
  row.hidden = false;
  row.classList.toggle("failed", Boolean(error));
  setText(status, text);
  if (error?.entry) offerDownload(status, error.entry);
  $(".retry", row).hidden = !error || Boolean(error.entry);
  $(".retry", row).onclick = () => load(row, requests.get(row));
  for (const link of $$("a", row)) link.hidden = !map;
  if (!map) return;
  for (const link of $$("a", row)) link.href = uploadUrl(map, "png");
  Object.assign($("img", row), { src: uploadUrl(map, "thumbnail"), alt: text });
  $(".save", row).download = map.name;
  $(".save", row).ariaLabel = `Save ${map.name}`;
}
