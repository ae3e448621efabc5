// The page's place in the browser's history: the gallery's filters and scroll position, and the dialog that is open.
// Each search is an entry. Any open dialog adds one more, so that Back closes it. This never scrolls or moves the focus.

import { $, $$ } from "./dom.js";

const FILTERS = ["q", "folder", "model", "since", "until", "starred", "verdict", "deleted"];
const WRITE_MS = 150; // browsers ignore or refuse a page that writes its history much more often

// `depth` counts the entries since the last one that had no dialog. `filters` holds only those that are set.
export const place = read();
let isNewSearch = false;
let returning = false; // while the browser takes back the entries of a dialog that has closed
let cooling = false;
let unsaved = false;

function read() {
  const query = new URLSearchParams(location.search);
  const filters = Object.fromEntries(FILTERS.map((name) => [name, query.get(name)]).filter(([, value]) => value));
  return { depth: 0, scroll: null, pageTop: 0, ...history.state, filters, picture: query.get("picture") };
}

export const sameFilters = (one, other) => FILTERS.every((name) => one[name] === other[name]);

function address() {
  const query = new URLSearchParams({ ...place.filters, ...(place.picture && { picture: place.picture }) }).toString();
  return location.pathname + (query && `?${query}`);
}

// Brings the history into line with `place`.
function write() {
  if (returning) return;
  unsaved = false;
  const depth = history.state?.depth ?? 0;
  if (place.depth < depth) {
    returning = true;
    history.go(place.depth - depth);
    return;
  }
  const pushes = isNewSearch || place.depth > depth;
  isNewSearch = false;
  place.depth = Math.min(place.depth, depth + 1);
  const state = { depth: place.depth, scroll: place.scroll, pageTop: place.pageTop, fromGrid: place.fromGrid };
  if (pushes) history.pushState(state, "", address());
  else history.replaceState(state, "", address());
}

function writeSoon() {
  unsaved = true;
  if (cooling) return;
  cooling = true;
  write();
  setTimeout(() => {
    cooling = false;
    if (unsaved) writeSoon();
  }, WRITE_MS);
}

// Changes the current entry.
export function remember(changes) {
  Object.assign(place, changes);
  writeSoon();
}

// Leaves the current entry as it is, for Back to return to.
function advance(changes) {
  if (unsaved) write();
  isNewSearch ||= "filters" in changes;
  Object.assign(place, changes);
  write();
}

export const enterSearch = (filters) => advance({ filters, scroll: null });
export const enterPicture = (picture, fromGrid) => advance({ picture, fromGrid, depth: place.depth + 1 });

// A picture in `place` counts as a dialog, since the viewer opens only once the server has found it.
function followDialogs() {
  const open = Boolean(place.picture || $("dialog[open]"));
  if (open && !place.depth) return advance({ depth: 1 });
  if (!open) place.depth = 0;
  write();
}

export function leavePicture() {
  place.picture = null;
  followDialogs();
}

// `arrive` shows the new `place` after Back or Forward.
export function setUpNavigation(arrive) {
  // Or the browser would undo the scrolling of whoever has just closed a dialog.
  history.scrollRestoration = "manual";
  const dialogs = new MutationObserver((changes) => {
    const viewer = $("#viewer");
    if (!viewer.open && changes.some(({ target }) => target === viewer)) leavePicture();
    else followDialogs();
  });
  for (const dialog of $$("dialog")) dialogs.observe(dialog, { attributeFilter: ["open"] });
  addEventListener("popstate", () => {
    if (returning) {
      returning = false;
      return write();
    }
    const next = read();
    if (sameFilters(next.filters, place.filters)) next.scroll = place.scroll;
    Object.assign(place, next, { pageTop: scrollY });
    for (const dialog of $$(next.picture ? "dialog[open]:not(#viewer)" : "dialog[open]")) dialog.close();
    followDialogs();
    arrive();
  });
  addEventListener("scroll", () => remember({ pageTop: scrollY }));
  addEventListener("pagehide", () => unsaved && write());

  // A link to a picture gets an entry without it first, so that Back closes the viewer there too.
  const { picture, depth } = place;
  if (picture && !depth) {
    remember({ picture: null });
    enterPicture(picture, true);
  }
  followDialogs();
}
