// The gallery's grid. It scrolls as if it held the whole listing, but only the rows near the view have tiles.

import { $, $$, showRows } from "./dom.js";
import { Slice, isDamaged, sliceAround, sliceAt } from "./listing.js";
import { pictureUrl } from "./server.js";
import { coalesced } from "./turns.js";

const SPARE_ROWS = 2; // above and below the view
const SPARE_PICTURES = 60; // fetched before and after those rows
const SMALLEST_TILE = 88;
const USUAL_TILE = 136; // with its gap
const GAP = 6;
const VERDICTS = { kept: "✓ Kept", rejected: "✕ Rejected" };
const scroller = $("#gallery-view");
const list = $("#gallery");

export let slice = new Slice({});
export let cursor = { index: 0 }; // the one tile that Tab reaches. It stays in the document when it is out of view.
export let columns = 1;
let pitch = 1; // from one row to the next, in pixels
let lead = 0; // empty cells before the first picture, so that new pictures push no others into another column
let load = null;
let hooks = {};

const rowOf = (index) => Math.floor((index + lead) / columns);
const firstOfRow = (row) => Math.max(row * columns - lead, 0);
export const firstInView = () => firstOfRow(Math.floor(scroller.scrollTop / pitch));
const endOfView = () => firstOfRow(Math.ceil((scroller.scrollTop + scroller.clientHeight) / pitch));
export const rowsInView = () => Math.max(Math.floor(scroller.clientHeight / pitch), 1);
const clamped = (index) => Math.max(Math.min(index, slice.total - 1), 0);
const cursorTile = () => $("button[tabindex='0']", list);
const marksOf = (picture) => [picture.starred && "★ Starred", VERDICTS[picture.verdict]].filter(Boolean);

function fill(row, { picture, index }) {
  const button = $("button", row);
  const image = $("img", row);
  Object.assign(row, { ariaPosInSet: index + 1, ariaSetSize: slice.total });
  row.style.left = `${((index + lead) % columns) * pitch}px`;
  row.style.top = `${rowOf(index) * pitch}px`;
  row.dataset.verdict = picture.verdict ?? "";
  image.onerror = async () => {
    if (await isDamaged(picture.key)) row.classList.add("unreadable");
    else image.removeAttribute("src"); // to be tried again
  };
  row.classList.toggle("damaged", picture.damaged);
  row.classList.toggle("named", picture.in_farm);
  if (!picture.damaged) image.src ||= `${pictureUrl(picture.key)}/thumbnail`;
  $(".name", row).textContent = picture.name.replace(/\.\w+$/, ""); // there is little room
  $(".verdict", row).textContent = VERDICTS[picture.verdict] ?? "";
  $(".star", row).hidden = !picture.starred;
  button.tabIndex = index === cursor.index ? 0 : -1;
  button.title = [picture.name, picture.damaged && "Damaged", ...marksOf(picture), picture.prompt].filter(Boolean).join("\n");
  hooks.fill(button, picture);
}

function setHeight() {
  list.style.height = slice.total ? `${(rowOf(slice.total - 1) + 1) * pitch - GAP}px` : "";
}

export function showTiles() {
  const focused = scroller.contains(document.activeElement);
  if (scroller.scrollTop <= 0) lead = 0;
  setHeight();
  const first = Math.max(firstInView() - SPARE_ROWS * columns, 0);
  const end = Math.min(endOfView() + SPARE_ROWS * columns, slice.total);
  if (!focused && (cursor.index < firstInView() || cursor.index >= endOfView())) cursor = { index: firstInView() };
  cursor.picture = slice.at(cursor.index) ?? cursor.picture;

  const tiles = slice.pictures.map((picture, each) => ({ picture, index: slice.offset + each }));
  const shown = tiles.filter(({ index }) => index >= first && index < end);
  if (cursor.picture && !shown.some(({ picture }) => picture.key === cursor.picture.key)) shown.push(cursor);
  shown.sort((one, other) => one.index - other.index);
  const images = $$("img", list);
  showRows(list, "#picture-template", shown, ({ picture }) => picture.key, fill);
  // This cancels their requests, or the tiles in view would wait for all those that were scrolled past.
  for (const image of images) if (!image.isConnected) image.removeAttribute("src");
  if (focused) focusCursor();
  if (!slice.holds(first - columns, end + columns)) load().catch(hooks.failed);
  hooks.shown();
}

// The grid itself holds the focus while the cursor's picture is on its way, or if there is none.
export const focusCursor = () => (cursorTile() ?? scroller).focus({ preventScroll: true });

function scrollPosition() {
  const index = firstInView();
  return scroller.scrollTop > 0 ? { index, key: slice.at(index)?.key, within: (scroller.scrollTop / pitch) % 1 } : null;
}

// Puts a picture first in the top row, of which the share `within` is scrolled out of view.
function putFirst(index, within = 0) {
  lead = (columns - (index % columns)) % columns;
  setHeight();
  scroller.scrollTop = Math.round((rowOf(index) + within) * pitch);
}

export function jumpTo(index) {
  scroller.scrollTop = rowOf(index) * pitch;
  showTiles();
}

export function moveCursor(index) {
  cursor = { index: clamped(index) };
  const top = rowOf(cursor.index) * pitch;
  scroller.scrollTop = Math.min(Math.max(scroller.scrollTop, top + pitch - GAP - scroller.clientHeight), top);
  showTiles();
}

// Puts the cursor on the tile that holds `element`. Safari does not focus a button that is clicked.
export function setCursor(element) {
  const index = Number(element.closest("li").ariaPosInSet) - 1;
  if (index !== cursor.index) cursor = { index };
  element.closest("button").focus({ preventScroll: true });
  showTiles();
}

export const scrollPageToCursor = () => cursorTile()?.scrollIntoView({ block: "nearest" });

// At the very top, new pictures come into view, unless the user is choosing among those that are there.
const holdsStill = () => scroller.scrollTop > 0 || hooks.isSelecting();

// Takes a newer slice, and keeps the pictures in view where they are on the screen.
function take(fresh) {
  const first = firstInView();
  const moved = holdsStill() && (fresh.firstShared(slice, first, -1) ?? fresh.firstShared(slice, first, 1));
  const shift = moved ? moved.to - moved.from : 0;
  const followed = fresh.firstShared(slice, cursor.index, 1);
  const mayHaveGone = fresh.total < slice.total;
  slice = fresh;
  if (followed) cursor = { index: followed.to };
  else if (mayHaveGone) cursor = { index: clamped(slice.holds(cursor.index, cursor.index + 1) ? cursor.index : first + shift) };
  else cursor.index += shift;

  const rows = Math.ceil((shift - lead) / columns);
  const top = scroller.scrollTop + rows * pitch;
  lead += rows * columns - shift;
  setHeight();
  if (rows) scroller.scrollTop = top;
  showTiles();
  hooks.scrolled(scrollPosition()); // only now may the first picture in view be known
}

const sliceSize = () => Math.ceil(innerHeight / pitch + 2 * SPARE_ROWS + 2) * columns + 2 * SPARE_PICTURES;
const sliceFrom = (filters, index) => sliceAt(filters, index - SPARE_ROWS * columns - SPARE_PICTURES, sliceSize());

async function sliceInView(filters) {
  const anchor = holdsStill() && slice.at(firstInView());
  const fresh = await sliceFrom(filters, firstInView());
  if (!anchor || fresh.indexOf(anchor) !== null) return fresh;
  // So many pictures have come or gone that those in view have left the slice.
  return (await sliceAround(filters, anchor.key, sliceSize())) ?? fresh;
}

async function firstSlice(filters, scroll) {
  const around = scroll?.key && (await sliceAround(filters, scroll.key, sliceSize()));
  return around || sliceFrom(filters, scroll?.index ?? 0);
}

function begin(fresh, scroll) {
  slice = fresh;
  cursor = { index: clamped(scroll ? (fresh.indexOf(scroll) ?? scroll.index) : 0) };
  putFirst(cursor.index, scroll?.within);
  showTiles();
}

// Changes to another listing, at a position that was remembered. The old tiles stay until the new ones have come.
export function showListing(filters, scroll) {
  const own = coalesced(async () => {
    if (load !== own) return;
    const begun = slice.filters === filters;
    const fresh = await (begun ? sliceInView(filters) : firstSlice(filters, scroll));
    if (load !== own) return; // the user has asked for another listing meanwhile
    if (begun) take(fresh);
    else begin(fresh, scroll);
  });
  load = own;
}

export const reloadTiles = () => load();

function measure() {
  const width = list.clientWidth + GAP;
  const fitting = Math.max(Math.round(width / USUAL_TILE), Math.min(Math.floor(width / (SMALLEST_TILE + GAP)), 3), 1);
  const position = scrollPosition();
  const resized = fitting !== columns || Math.floor(width / fitting) !== pitch;
  columns = fitting;
  pitch = Math.floor(width / fitting);
  list.style.setProperty("--side", `${pitch - GAP}px`);
  if (resized && position) putFirst(position.index, position.within);
}

// `given` has fill(button, picture), shown(), scrolled(position), failed(error) and isSelecting().
export function setUpTiles(given) {
  hooks = given;
  measure();
  const resize = () => {
    measure();
    showTiles();
  };
  // This waits for the next frame, because the tiles change the height of what is observed.
  new ResizeObserver(() => requestAnimationFrame(resize)).observe(scroller);
  scroller.addEventListener("scroll", () => {
    showTiles();
    hooks.scrolled(scrollPosition());
  });
}
