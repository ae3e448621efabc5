// The three ways in which a file comes to the page: chosen, dropped and pasted.

import { $, $$ } from "./common.js";

export function chooseFiles(multiple, take) {
  const chooser = Object.assign($("#chooser"), { multiple, value: "" });
  chooser.onchange = () => chooser.files.length && take([...chooser.files]);
  chooser.click();
}

// `destination` gives the place for files that are dropped on an element, or pasted while it has the focus.
// `take` gets the files and that place.
export function acceptFiles(destination, take) {
  const unmark = () => $$(".dropping").forEach((element) => element.classList.remove("dropping"));
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the page for the file
    unmark();
    const place = destination(event.target);
    (place.closest("details:not([open])") ?? place).classList.add("dropping");
  });
  document.addEventListener("dragleave", unmark);
  document.addEventListener("drop", (event) => {
    unmark();
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    take([...event.dataTransfer.files], destination(event.target));
  });
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs copy a picture of the text along with the text.
    const typing = document.activeElement.matches("input, textarea") && types.includes("text/plain");
    if (!files.length || typing) return;
    event.preventDefault();
    take([...files], destination(document.activeElement));
  });
}
