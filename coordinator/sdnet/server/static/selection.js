// What the user does in the grid with pointer, finger and keys: opening a picture, selecting many, and acting on them.

import { commandOf, judge, one, purge, report, restore, saveArchive, star, trash, undo } from "./changes.js";
import { $, $$, setText } from "./dom.js";
import { whenLongPressed } from "./gestures.js";
import { allKeys, sliceAround } from "./listing.js";
import { showProblem } from "./messages.js";
import * as tiles from "./tiles.js";
import { inTurns } from "./turns.js";
import { viewTile } from "./viewer.js";

const card = $("#gallery-card");
const scroller = $("#gallery-view");
const bar = $("#selection");
const inTurn = inTurns((error) => showProblem(error, $("#gallery-foot .last-change")));
let selected = new Set(); // of keys
let selecting = false;
let range = null; // the key that a range starts from, and what was selected before it

export const isSelecting = () => selecting;

export function fillTile(button, picture) {
  button.ariaLabel = `${selecting ? "Select" : "Open"} ${picture.name}`;
  button.ariaPressed = selecting ? selected.has(picture.key) : null;
  button.toggleAttribute("data-once", !selecting);
}

// The pictures outside the slice are not known, so a selection that reaches beyond it is judged by the rest.
function allStarred() {
  const known = tiles.slice.pictures.filter(({ key }) => selected.has(key));
  return known.length > 0 && known.every(({ starred }) => starred);
}

export function showSelection() {
  const { total, filters, pictures } = tiles.slice;
  card.classList.toggle("selecting", selecting);
  bar.hidden = !selecting;
  $("#select").ariaPressed = selecting;
  $("#select").hidden = !total && !selecting;
  setText($("#selected-count"), `${selected.size.toLocaleString("en")} selected`);
  setText($("#select-all"), `Select all ${total.toLocaleString("en")}`);
  setText($("[data-command=star]", bar), allStarred() ? "Unstar" : "Star");
  const hasFarm = pictures.some((picture) => picture.in_farm && (filters.folder || filters.verdict || selected.has(picture.key)));
  for (const button of $$("[data-command]", bar)) {
    const isForDeleted = button.hasAttribute("data-deleted");
    button.hidden = isForDeleted !== Boolean(filters.deleted) || (button.hasAttribute("data-farm") && !hasFarm);
    button.ariaDisabled = !selected.size;
  }
}

function select(keys) {
  selected = new Set(keys);
  selecting = true;
  tiles.showTiles();
}

export function endSelection() {
  if (bar.contains(document.activeElement)) tiles.focusCursor();
  selected = new Set();
  selecting = false;
  range = null;
  tiles.showTiles();
}

function toggle({ key }) {
  if (!selected.delete(key)) selected.add(key);
  range = { key, before: [...selected] };
  select(selected);
}

async function selectUpTo({ key }) {
  range ??= { key, before: [...selected] };
  const { slice } = tiles;
  const { key: start, before } = range;
  let keys = slice.pictures.map((picture) => picture.key);
  if (!keys.includes(start) || !keys.includes(key)) keys = await allKeys(slice.filters);
  if (slice.filters !== tiles.slice.filters) return;
  const ends = [keys.indexOf(start), keys.indexOf(key)].filter((index) => index >= 0);
  select([...before, ...keys.slice(Math.min(...ends), Math.max(...ends) + 1)]);
}

async function selectAll() {
  const { filters } = tiles.slice;
  const keys = await allKeys(filters);
  if (filters === tiles.slice.filters) select(keys);
}

async function takeBack() {
  const key = await undo();
  await tiles.reloadTiles();
  const around = key && (await sliceAround(tiles.slice.filters, key, 1));
  if (around) tiles.moveCursor(around.indexOf({ key }));
  tiles.focusCursor();
}

// Acts on the selection, or else on the picture that has the focus.
async function act(command) {
  if (command === "undo") return takeBack();
  const { filters } = tiles.slice;
  const { picture } = tiles.cursor;
  if (selecting ? !selected.size : !picture) return;
  const subject = selecting ? { keys: [...selected], filters } : one(picture);
  if (command === "save") return saveArchive(subject);
  if (filters.deleted) {
    if (command === "restore") await restore(subject);
    else if (command !== "delete" || !(await purge(subject))) return;
  } else if (command === "star") {
    await star(subject, !(selecting ? allStarred() : picture.starred));
  } else if (command === "delete") {
    await trash(subject);
  } else {
    await judge(subject, command);
    // If the picture has left the listing already, the cursor has gone on by itself.
    if (!selecting && command !== "none" && tiles.cursor.picture?.key === picture.key) tiles.moveCursor(tiles.cursor.index + 1);
  }
  tiles.focusCursor();
  endSelection();
  await tiles.reloadTiles();
}

function destination(key) {
  const { index } = tiles.cursor;
  const page = tiles.rowsInView() * tiles.columns;
  const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -tiles.columns, ArrowDown: tiles.columns, PageUp: -page, PageDown: page };
  return { Home: 0, End: tiles.slice.total - 1 }[key] ?? index + moves[key];
}

async function moveCursor({ key, shiftKey }) {
  if (shiftKey && tiles.cursor.picture) range ??= { key: tiles.cursor.picture.key, before: [...selected] };
  if (!shiftKey) range = null;
  tiles.moveCursor(destination(key));
  if (!tiles.cursor.picture) await tiles.reloadTiles();
  tiles.scrollPageToCursor();
  if (shiftKey && tiles.cursor.picture) await selectUpTo(tiles.cursor.picture);
}

function taskOfKey(event) {
  const inGrid = scroller.contains(event.target);
  const withControl = event.ctrlKey || event.metaKey;
  const command = commandOf(event);
  if (event.key === "Escape" && selecting) return endSelection;
  if (withControl && event.key.toLowerCase() === "a") return selectAll;
  if (command && (inGrid || selecting || command === "undo")) return () => act(command);
  if (!inGrid || event.altKey) return null;
  if (event.key === " ") return () => tiles.cursor.picture && toggle(tiles.cursor.picture);
  return Number.isNaN(destination(event.key)) ? null : () => moveCursor(event);
}

function pictureOfTile(element) {
  tiles.setCursor(element);
  return tiles.cursor.picture;
}

function clickTile(event) {
  if (!event.target.closest("button")) return;
  const picture = pictureOfTile(event.target);
  if (event.shiftKey) inTurn(() => selectUpTo(picture));
  else if (selecting || event.ctrlKey || event.metaKey || event.target.matches(".check")) inTurn(() => toggle(picture));
  else viewTile(picture);
}

export function setUpSelection() {
  scroller.onclick = clickTile;
  whenLongPressed(scroller, "button", (tile) => toggle(pictureOfTile(tile)));
  card.addEventListener("keydown", (event) => {
    const task = !event.target.matches("input:not([type=range]), select") && taskOfKey(event);
    if (!task) return;
    event.preventDefault();
    inTurn(task);
  });
  // Firefox clicks a button when Space comes up, even if the press was handled.
  scroller.addEventListener("keyup", (event) => event.key === " " && event.preventDefault());
  for (const button of $$("[data-command]", card)) button.onclick = () => inTurn(() => act(button.dataset.command));
  $("#select").onclick = () => (selecting ? endSelection() : select([]));
  $("#select-all").onclick = () => inTurn(selectAll);
  $("#end-selection").onclick = endSelection;
  $("#dismiss-change").onclick = () => {
    tiles.focusCursor();
    report("");
  };
}
