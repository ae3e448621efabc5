// The gallery and its viewer.

import { showActions, startFrom } from "./actions.js";
import { $, showRows } from "./dom.js";
import { clearProblem, showProblem } from "./messages.js";
import { ask, describe, pictureUrl } from "./server.js";

const PAGE = 24;
const viewer = $("#viewer");
let shown = PAGE;

const underGallery = (error) => showProblem(error, $("#gallery"));
const inViewer = (error) => showProblem(error, $("#viewer-actions"));

// Returns the newest picture's name, if there is one.
export async function refreshGallery(signal) {
  const { names, total } = await ask(`page/gallery?count=${shown}`, "GET", undefined, signal);
  showRows($("#gallery"), "#picture-template", names, String, (row, name) => {
    $("img", row).src ||= `${pictureUrl(name)}/thumbnail`;
    $("button", row).setAttribute("aria-label", `Open ${name}`);
    $("button", row).onclick = () => view(name).catch(underGallery);
  });
  $("#more").hidden = total <= shown;
  return names[0];
}

export async function view(name) {
  const about = await describe(name);
  $("#viewer-image").removeAttribute("src"); // or the last picture shows until this one has come
  Object.assign($("#viewer-image"), { src: `${pictureUrl(name)}/view`, alt: about.parameters.Prompt ?? name });
  $("#viewer-image").classList.toggle("transparent", about.transparent);
  $("#viewer-link").href = pictureUrl(name);
  $("#viewer-parameters").textContent = about.info;
  showActions($("#viewer-actions"), name, about);
  $("#start-from").onclick = () => startFrom(name).catch(inViewer);
  $("#delete").onclick = () => {
    if (!confirm("Delete this picture from the server?")) return;
    ask(`page/gallery/${name}`, "DELETE").then(() => refreshGallery()).then(() => viewer.close(), inViewer);
  };
  viewer.showModal();
}

viewer.onclose = () => $(".problem", viewer) && clearProblem();
$("#more").onclick = () => {
  shown += PAGE;
  refreshGallery().catch(underGallery);
};
