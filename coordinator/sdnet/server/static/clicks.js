// Tells a double click, which must act once, from a series of clicks, each of which must act.
// It guards the controls that have `data-once`. Those that give it a value can be clicked in series, and a series
// goes on with whichever control of the same value has moved under the pointer, such as the next job's Cancel.

const DOUBLE_MS = 250; // nobody who means two clicks is quicker
const SERIES_MS = 500; // and hardly anybody's double click is slower
const NEAR_PIXELS = 16;
let last = null; // the latest click of a run at one spot: {event, kind, count, acted, doubtful}
let replaying = false;

const kindOf = (element) => element?.closest("[data-once]")?.dataset.once;

// Not every browser counts taps in `detail`. A key press has a `detail` of 0, and no position.
function follows(event, earlier) {
  const near = Math.hypot(event.clientX - earlier.clientX, event.clientY - earlier.clientY) < NEAR_PIXELS;
  const soon = event.detail > 1 || event.timeStamp - earlier.timeStamp < SERIES_MS;
  return soon && (event.detail ? near : event.target === earlier.target);
}

function replay({ clientX, clientY }, kind) {
  const element = document.elementFromPoint(clientX, clientY);
  replaying = true;
  if (kindOf(element) === kind) element.click();
  replaying = false;
}

function guard(event) {
  if (replaying) return;
  const kind = kindOf(event.target);
  if (!last || !follows(event, last.event)) {
    last = kind === undefined ? null : { event, kind, count: 1, acted: true };
    return;
  }
  const count = last.count + 1;
  const isDouble = last.acted && event.timeStamp - last.event.timeStamp < DOUBLE_MS;
  const isSeries = Boolean(kind) && kind === last.kind && !isDouble;
  // A slower second click may be either. Only a third one tells, and the second then acts too.
  const doubtful = isSeries && count === 2 && event.detail > 1;
  if (isSeries && last.doubtful) setTimeout(replay, 0, event, kind);
  last = { event, kind: last.kind, count, acted: isSeries && !doubtful, doubtful };
  if (last.acted) return;
  event.preventDefault();
  event.stopPropagation();
}

export function guardClicks() {
  document.addEventListener("click", guard, true);
  document.addEventListener("input", () => (last = null));
  // A key that is held down would go on to press each button that the focus moves to.
  document.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && event.repeat && event.target.matches("button")) event.preventDefault();
  });
}
