// What the form does when it is typed in, pressed and sent.

import { loadChoices, offered } from "./choices.js";
import { $, $$, field } from "./dom.js";
import { changed, draft, onChange, replaceDraft, undoable } from "./draft.js";
import { blankPrompt, showForm } from "./fields.js";
import { hideUndo, keepUploads, showUndo } from "./history.js";
import { uploadsDone } from "./image_inputs.js";
import { jobsOfDraft } from "./jobs.js";
import { checkFields, clearProblem, showNotes, showProblem } from "./messages.js";
import { setUpNumbers, valueOf } from "./numbers.js";
import { FACES } from "./repairs.js";
import { queue } from "./server.js";
import { PRINT_SIZES, SHAPES, rivalsOf } from "./sizes.js";

const form = $("#form");
const button = $("#draw");
let sending = false;

export function setUpForm() {
  setUpNumbers();
  $("#print-sizes").append(...[...PRINT_SIZES.keys()].map((name) => new Option(name, name)));
  $("#shapes").append(...[...SHAPES.keys()].map((name) => new Option(name, name)));
  // What was typed while the page was loading wins over what was saved.
  const typed = $$("[name]", form).filter((each) => each.value).map((each) => [each.name, valueOf(each)]);
  undoable("What you typed replaced the saved text.", () => Object.assign(draft.values, Object.fromEntries(typed)));
  onChange(() => {
    clearProblem();
    showNotes([]);
    chooseOnlyAdapter();
    showForm();
    showUndo();
    refreshChoices();
  });
  changed();
  keepUploads();
  $("#settings").open ||= matchMedia("(min-width: 720px)").matches;
  for (const section of $$("details.active", form)) section.open = true;
  button.disabled = false;
}

export async function refreshChoices() {
  if (!(await loadChoices(draft.values.model ?? ""))) return;
  chooseOnlyAdapter();
  showForm();
}

const only = (list) => (offered.lists[list]?.length === 1 ? offered.lists[list][0] : "");

function chooseOnlyAdapter() {
  if (draft["ip-adapter-image"].length && !offered.defaults["ip-adapter"]) draft.values["ip-adapter"] ||= only("adapters");
}

function addRow(name, item) {
  draft[name].push(item);
  changed();
  const list = $(`[data-rows=${name}]`);
  list.closest("details").open = true;
  $("select", list.lastElementChild).focus();
}

// It goes at the caret, or after the word that the caret is in. Brackets and punctuation need no space.
function addWildcard(list) {
  const prompt = field("prompt");
  const { value, selectionEnd: caret } = prompt;
  const isInWord = /[\p{L}\p{N}_]$/u.test(value.slice(0, caret));
  const at = isInWord ? caret + value.slice(caret).search(/[^\p{L}\p{N}_]|$/u) : caret;
  const before = value.slice(0, at).replace(/[^\s([{|]$/, "$& ");
  const after = value.slice(at).replace(/^[^\s,.;:!?)\]}|]/, " $&");
  const head = `${before}__${list.value}__`;
  draft.values.prompt = prompt.value = head + after;
  prompt.setSelectionRange(head.length, head.length); // for the next one
  list.value = "";
}

async function draw() {
  clearProblem();
  if (!(await uploadsDone()).every(Boolean)) return;
  if (!field("prompt").value.trim() && blankPrompt()) {
    draft.values.prompt = blankPrompt();
    changed();
  }
  checkFields(form);
  const notes = await queue(jobsOfDraft());
  hideUndo();
  showNotes(notes);
  $(notes.length ? "#notes" : "#stage").scrollIntoView({ block: "nearest" });
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (sending) return;
  sending = true;
  button.setAttribute("aria-busy", true);
  await draw().catch(showProblem);
  sending = false;
  button.setAttribute("aria-busy", false);
};
form.oninput = ({ target }) => {
  if (target.id === "wildcard") addWildcard(target);
  else if (target.name) draft.values[target.name] = valueOf(target);
  for (const flag of rivalsOf(target.name)) delete draft.values[flag];
  changed();
};
// An `onkeydown` handler would cancel the key whenever it returned false.
form.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (key === "Enter" && event.repeat && target.type !== "textarea") event.preventDefault();
  if (key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault(); // or a one-line field would submit a second time
  if (!event.repeat) button.click();
});

$("[data-add=lora]").onclick = () => addRow("lora", { name: only("loras") });
$("[data-add=controls]").onclick = () => addRow("controls", { model: only("controlnets"), pictures: [] });
$("[data-add=adapters]").onclick = () => addRow("adapters", { model: only("adapters"), pictures: [] });
$("[data-add=repairs]").onclick = () => addRow("repairs", { model: draft.repairs.length ? "" : FACES });
$("[data-add=vary]").onclick = () => addRow("vary", {});
$("#tile-control").onclick = () => {
  const model = offered.lists.controlnets?.find((name) => /tile/i.test(name)) ?? only("controlnets");
  addRow("controls", { model, pictures: [] });
};
$("#keep-shape").onclick = () => {
  undoable("Width and Height were cleared.", () => (draft.values.width = draft.values.height = ""));
  button.focus();
};
$("#extend").onclick = () => {
  draft.values.outpaint = "true";
  changed();
  button.focus();
};
$("#carried button").onclick = () => {
  undoable("The picture's other settings were dropped.", () => (draft.carried = {}));
  button.focus();
};
$("#reset").onclick = () => replaceDraft("The form was cleared.", {});
