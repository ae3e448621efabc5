// The gallery, which keeps its filters, grid and viewer in step with the server and with the browser's history.

import { pictures, whenChanged } from "./changes.js";
import { $, setText } from "./dom.js";
import { setUpFilters, showFacets, showFilters } from "./filters.js";
import { facets } from "./listing.js";
import { clearProblem, showProblem } from "./messages.js";
import { place, remember, sameFilters, setUpNavigation } from "./navigation.js";
import { setUpRedo, showFarm, showRedo } from "./redo.js";
import { endSelection, fillTile, isSelecting, setUpSelection, showSelection } from "./selection.js";
import { Unavailable } from "./server.js";
import * as tiles from "./tiles.js";
import { coalesced } from "./turns.js";
import { refreshViewer, viewPlace } from "./viewer.js";

export { view } from "./viewer.js";

const LONG_LISTING = 100; // from here on, a slider is quicker than scrolling
const slider = $("#gallery-slider input");
let asked = null; // the filters that the grid shows, or is fetching
let changes = null; // the server's count, as of the last refresh
let begun = false;

// A server that is away has its own banner, and the listing is asked for again when it is back.
function failed(error) {
  if (error instanceof Unavailable) changes = null;
  else showProblem(error, $("#filters"), null);
}

function emptyText({ deleted, ...others }) {
  if (Object.keys(others).length) return "No picture matches.";
  return deleted ? "Nothing has been deleted." : "Pictures that you draw are kept here.";
}

function showSummary() {
  const { filters, total } = tiles.slice;
  // A search keeps the grid's height, or the page would jump under the search box as the matches get fewer.
  $("#gallery-card").classList.toggle("filtered", Object.keys(filters).length > 0);
  $("#gallery").dataset.empty = total ? "" : emptyText(filters);
  const count = pictures(total) + ($("#indexing").hidden ? "" : " so far");
  setText($("#gallery-count"), total || Object.keys(filters).length ? count : "");
  showSelection();

  const first = tiles.slice.at(tiles.firstInView());
  $("#gallery-slider").hidden = total < LONG_LISTING;
  slider.max = Math.max(total - tiles.rowsInView() * tiles.columns, 0);
  // It counts pictures, and must be free to move within a row.
  if (Math.abs(slider.value - tiles.firstInView()) >= tiles.columns) slider.value = tiles.firstInView();
  if (!first) return;
  const byName = filters.folder && first.in_farm;
  slider.ariaValueText = byName ? first.name : new Date(first.time * 1000).toLocaleDateString([], { dateStyle: "medium" });
  setText($("#gallery-slider span"), slider.ariaValueText);
}

const reloadFacets = coalesced(async () => {
  const answer = await facets();
  showFacets(answer);
  showFarm(answer.folders);
});

const reload = () => Promise.all([tiles.reloadTiles(), reloadFacets()]).catch(failed);

function changeListing() {
  asked = place.filters;
  if ($("#filters + .problem")) clearProblem();
  tiles.showListing(asked, place.scroll);
  endSelection();
  return reload();
}

async function arrive() {
  if (!sameFilters(asked, place.filters)) {
    showFilters();
    await changeListing();
  }
  viewPlace();
}

// The page has its height only once the first pictures are there.
async function begin(loading) {
  begun = true;
  const { pageTop } = place;
  await loading;
  if (!scrollY) scrollTo(0, pageTop);
  viewPlace();
}

export function showGallery({ gallery, indexing, redo }) {
  showRedo(redo);
  $("#indexing").hidden = !indexing;
  if (indexing) {
    setText($("#indexing span"), `Reading the folders: ${indexing.done.toLocaleString("en")} of ${pictures(indexing.total)}`);
    Object.assign($("#indexing progress"), { max: indexing.total || 1, value: indexing.done });
  }
  if (begun) showSummary();
  if (gallery === changes) return;
  changes = gallery;
  refreshViewer();
  const loading = reload();
  if (!begun) begin(loading);
}

// `wake` asks the server for its state at once.
export function setUpGallery(wake) {
  asked = place.filters;
  // Until the new listing has come, the position is that of the old one.
  const scrolled = (scroll) => tiles.slice.filters === asked && remember({ scroll });
  tiles.setUpTiles({ fill: fillTile, shown: showSummary, scrolled, failed, isSelecting });
  tiles.showListing(asked, place.scroll);
  setUpNavigation(arrive);
  setUpFilters(changeListing);
  setUpSelection();
  setUpRedo(wake);
  whenChanged(wake);
  slider.oninput = () => tiles.jumpTo(slider.valueAsNumber);
}
