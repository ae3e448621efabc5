// The viewer, which shows one picture and steps through the listing that it is in.

import { showActions, startFrom } from "./actions.js";
import { commandOf, judge, one, purge, restore, star, trash, undo } from "./changes.js";
import { $, $$, setText } from "./dom.js";
import { whenSwiped } from "./gestures.js";
import { isDamaged, sliceAround, sliceAt } from "./listing.js";
import { clearProblem, showProblem } from "./messages.js";
import { enterPicture, leavePicture, place, remember } from "./navigation.js";
import { describe, pictureUrl } from "./server.js";
import { dimensions } from "./sizes.js";
import * as tiles from "./tiles.js";
import { inTurns } from "./turns.js";

const SLICE_SIZE = 40;
const NEIGHBOURS = [1, -1, 2]; // which are loaded ahead
const ARROWS = { ArrowLeft: "previous", ArrowRight: "next" };
const RELATIONS = { upscale: "Upscaled from", variation: "A variation of", "cut-out": "Cut out from", repair: "Repaired from" };
const viewer = $("#viewer");
const image = $("#viewer-image");
const preloaded = NEIGHBOURS.map(() => new Image());
const inTurn = inTurns(failed);

let slice = null;
let picture = null;
let index = 0; // of the picture in the listing. If it has left the listing, this is the one that followed it.
let leadsGrid = false; // whether the grid's cursor goes along
let stale = false;

const viewUrl = ({ key }) => `${pictureUrl(key)}/view`;
const isListed = () => slice.at(index)?.key === picture.key;
const beside = (by) => index + by - (by > 0 && !isListed() ? 1 : 0);
const exists = (each) => each >= 0 && each < slice.total;

function failed(error) {
  showProblem(error, $(".last-change", viewer.open ? viewer : $("#gallery-foot")));
}

// A button that is hidden would take the focus with it.
function keepFocus() {
  const focused = document.activeElement;
  if (viewer.open && !(viewer.contains(focused) && focused.offsetParent)) $("#viewer-frame").focus({ preventScroll: true });
}

function showMarks() {
  const total = slice.total.toLocaleString("en");
  setText($("#viewer-position"), isListed() ? `${(index + 1).toLocaleString("en")} of ${total}` : "No longer listed");
  $("#previous").ariaDisabled = !exists(beside(-1));
  $("#next").ariaDisabled = !exists(beside(1));
  $("[data-command=star]", viewer).ariaPressed = picture.starred;
  for (const verdict of ["kept", "rejected"]) {
    Object.assign($(`[data-command=${verdict}]`, viewer), { hidden: !picture.in_farm, ariaPressed: picture.verdict === verdict });
  }
  $("#viewer-marks").hidden = picture.deleted;
  $("#viewer-deleted").hidden = !picture.deleted;
  $("#viewer-tools").hidden = picture.deleted || picture.damaged;
  keepFocus();
}

async function showDetails({ key }) {
  const about = await describe(key).catch(() => null);
  if (!about || picture.key !== key) return;
  image.classList.toggle("transparent", about.transparent);
  $("#viewer-parameters").textContent = about.info;
  showActions($("#viewer-actions"), key, about);
  const { source } = about;
  $("#viewer-source").hidden = !source;
  if (source) {
    $("#viewer-source img").src = `${pictureUrl(source.key)}/thumbnail`;
    $("#viewer-source .relation").textContent = RELATIONS[source.relation] ?? "Made from";
    $("#viewer-source .name").textContent = source.name;
    $("#viewer-source").onclick = () => inTurn(() => viewSource(source));
  }
  keepFocus();
}

function showPicture() {
  image.removeAttribute("src"); // or the last picture shows until this one has come
  image.alt = picture.prompt || picture.name;
  if (!picture.damaged) image.src = viewUrl(picture);
  viewer.classList.toggle("damaged", picture.damaged);
  $("#viewer-link").href = pictureUrl(picture.key);
  Object.assign($("#viewer-name"), { textContent: picture.name, title: picture.name });
  const when = new Date(picture.time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  $("#viewer-facts").textContent = [picture.width && dimensions(picture), when].filter(Boolean).join(" · ");
  $("#viewer-parameters").textContent = picture.prompt;
  $("#viewer-source").hidden = true;
  showActions($("#viewer-actions"), picture.key, { picture });
  if ($(".problem", viewer)) clearProblem();
  if (!picture.damaged) showDetails(picture);
}

function show(next) {
  const isOther = next.key !== picture?.key;
  picture = next;
  if (isOther) showPicture();
  if (isOther && viewer.open) remember({ picture: picture.key });
  $("#viewer-back").hidden = place.depth < 2;
  showMarks();
  NEIGHBOURS.forEach((by, each) => {
    const neighbour = slice.at(beside(by));
    if (neighbour && !neighbour.damaged) preloaded[each].src = viewUrl(neighbour);
  });
}

function leadGrid() {
  if (!viewer.open || !leadsGrid || place.depth > 1 || slice.filters !== tiles.slice.filters) return;
  tiles.moveCursor(tiles.slice.indexOf(picture) ?? index);
  tiles.scrollPageToCursor();
}

function open(found, key) {
  slice = found;
  index = slice.indexOf({ key });
  if (!viewer.open) picture = null; // what is known of it may have changed
  show(slice.at(index));
  if (!viewer.open) viewer.showModal();
  viewer.scrollTop = 0;
}

// Returns a slice of the preferred listing if that has the picture, or else of one that does.
async function locate(key, preferred = tiles.slice.filters) {
  for (const filters of [preferred, {}, { deleted: "1" }]) {
    const found = await sliceAround(filters, key, SLICE_SIZE);
    if (found) return found;
  }
  throw new Error("That picture is no longer in the library.");
}

// Back returns from this picture to whatever is shown now.
function enter(found, key) {
  enterPicture(key, leadsGrid);
  open(found, key);
}

async function viewSource({ key }) {
  const found = await locate(key);
  if (viewer.open) enter(found, key);
}

async function reload() {
  const { filters } = slice;
  const fresh = (await sliceAround(filters, picture.key, SLICE_SIZE)) ?? (await sliceAt(filters, index - SLICE_SIZE / 2, SLICE_SIZE));
  const own = fresh.indexOf(picture);
  index = own ?? fresh.successor(slice, index);
  slice = fresh;
  show(own === null ? picture : fresh.at(own));
}

async function step(by) {
  if (exists(beside(by)) && !slice.at(beside(by))) await reload();
  if (!slice.at(beside(by))) return;
  index = beside(by);
  show(slice.at(index));
  leadGrid();
  if (!slice.holds(index - NEIGHBOURS.length, index + NEIGHBOURS.length)) refreshViewer();
}

async function stepOffRemoved() {
  await reload();
  if (isListed()) return;
  if (slice.total) return step(exists(index) ? 1 : -1);
  viewer.close();
  $("#gallery-foot [data-command=undo]").focus();
}

async function mark(verdict) {
  await judge(one(picture), verdict);
  picture.verdict = verdict === "none" ? null : verdict;
  showMarks();
  if (verdict !== "none") await step(1);
}

async function takeBack() {
  const key = await undo();
  if (!key) return;
  // The grid must have the picture again before its cursor can go there.
  const [found] = await Promise.all([locate(key, slice.filters), tiles.reloadTiles()]);
  if (viewer.open) open(found, key);
  leadGrid();
}

async function act(command) {
  if (command === "next" || command === "previous") return step(command === "next" ? 1 : -1);
  if (command === "undo") return takeBack();
  if (picture.deleted) {
    if (command === "restore") await restore(one(picture));
    else if (command !== "delete" || !(await purge(one(picture)))) return;
    return stepOffRemoved();
  }
  if (command === "delete") return trash(one(picture)).then(stepOffRemoved);
  if (command !== "star") return mark(command);
  await star(one(picture), !picture.starred);
  picture.starred = !picture.starred;
  showMarks();
}

export function viewTile({ key }) {
  const found = tiles.slice;
  inTurn(async () => {
    if (viewer.open) return;
    leadsGrid = true;
    enter(found.indexOf({ key }) === null ? await locate(key) : found, key);
  });
}

export async function view(key) {
  const found = await locate(key);
  if ($("dialog[open]")) return;
  leadsGrid = false;
  enter(found, key);
}

// Opens the picture that the history has, after a reload, Back or Forward.
export function viewPlace() {
  const key = place.picture;
  if (!key) return;
  inTurn(async () => {
    const found = await locate(key).catch((error) => {
      viewer.close();
      leavePicture();
      throw error;
    });
    if (place.picture !== key) return;
    leadsGrid = place.fromGrid;
    open(found, key);
    leadGrid();
  });
}

// If it fails, the viewer goes on with the slice that it has.
export function refreshViewer() {
  stale = true;
  inTurn(async () => {
    if (!stale || !viewer.open) return;
    stale = false;
    await reload().catch(() => {});
  });
}

viewer.addEventListener("keydown", (event) => {
  const plain = !(event.altKey || event.ctrlKey || event.metaKey); // Alt+Left is Back
  const command = (plain && ARROWS[event.key]) || commandOf(event);
  if (!command) return;
  event.preventDefault();
  inTurn(() => act(command));
});
for (const button of $$("[data-command]", viewer)) {
  // A verdict's button takes it off again.
  const { command } = button.dataset;
  button.onclick = () => inTurn(() => act(command === picture.verdict ? "none" : command));
}
whenSwiped($("#viewer-frame"), (by) => inTurn(() => step(by)));
image.onerror = async () => {
  const { key } = picture;
  const damaged = await isDamaged(key);
  if (key !== picture.key) return;
  if (damaged) viewer.classList.add("damaged");
  else failed(new Error("The picture could not be fetched."));
};
$("#viewer-back").onclick = () => history.back();
$("#start-from").onclick = () => startFrom(picture.key).catch(failed);

viewer.onclose = () => {
  if (viewer.open) return;
  if ($(".problem", viewer)) clearProblem();
  // Whoever closed the viewer may have put the focus elsewhere, and then it stays there.
  const focused = document.activeElement;
  if (focused !== document.body && !focused.closest("#viewer, #gallery-view")) return;
  if (leadsGrid) tiles.focusCursor();
  else $("#stage-actions a").focus({ preventScroll: true });
};
