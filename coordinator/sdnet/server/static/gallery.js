// Finished pictures, and the viewer that one opens in.

import { $, ask, showProblem, showRows, url } from "./common.js";
import { startFrom, useSettings } from "./form.js";

const PAGE = 24;
let shown = PAGE;

export const pictureUrl = (name) => url(`page/gallery/${name}`);
export const describe = (name) => ask(`page/gallery/${name}/parameters`);

// Gives the newest picture's name, if there is one.
export async function refreshGallery() {
  const { names, total } = await ask(`page/gallery?count=${shown}`);
  showRows($("#gallery"), "#picture-template", names, (name) => name, (row, name) => {
    $("img", row).src ||= `${pictureUrl(name)}/thumbnail`;
    $("button", row).ariaLabel = `Open ${name}`;
    $("button", row).onclick = () => view(name).catch(showProblem);
  });
  $("#more").hidden = total <= shown;
  return names[0];
}

export async function view(name) {
  const viewer = $("#viewer");
  const { info, parameters } = await describe(name);
  Object.assign($("#viewer-image"), { src: pictureUrl(name), alt: parameters.Prompt ?? "" });
  Object.assign($("#download"), { href: pictureUrl(name), download: name });
  $("#viewer-parameters").textContent = info;
  const closing = (action) => () => {
    viewer.close();
    action().catch(showProblem);
  };
  $("#reuse").onclick = closing(async () => useSettings(parameters));
  $("#start-from").onclick = closing(async () => {
    startFrom(new File([await (await fetch(pictureUrl(name))).blob()], name, { type: "image/png" }));
  });
  const remove = closing(() => ask(`page/gallery/${name}`, "DELETE").then(refreshGallery));
  $("#delete").onclick = () => {
    if (confirm("Delete this picture from the server?")) remove();
  };
  viewer.showModal();
}

$("#close").onclick = () => $("#viewer").close();
$("#viewer").addEventListener("click", (event) => {
  if (event.target === event.currentTarget) $("#viewer").close();
});
$("#more").onclick = () => {
  shown += PAGE;
  refreshGallery().catch(showProblem);
};
