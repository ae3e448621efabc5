// Stars, verdicts, deleting and saving, for the grid and the viewer alike. It says what was done, and can undo it.

import { $, $$ } from "./dom.js";
import { allKeys } from "./listing.js";
import { clearProblem } from "./messages.js";
import { Unavailable, ask, url } from "./server.js";

const VERBS = {
  starred: new Map([[false, "Unstarred"], [true, "Starred"]]),
  verdict: new Map([["none", "Unmarked"], ["kept", "Kept"], ["rejected", "Rejected"]]),
};
const KEYS = { s: "star", k: "kept", x: "rejected", u: "none", delete: "delete", backspace: "delete", z: "undo" };
const steps = []; // what Undo takes back, the latest last
let onChanged = () => {};

export const whenChanged = (listener) => (onChanged = listener);
export const pictures = (count) => `${count.toLocaleString("en")} picture${count === 1 ? "" : "s"}`;

// Returns the command that a key press stands for. A key that is held down acts once, and the browser keeps its shortcuts.
export function commandOf(event) {
  const command = KEYS[event.key.toLowerCase()];
  const isShortcut = event.altKey || ((event.ctrlKey || event.metaKey) && command !== "undo");
  return event.repeat || isShortcut ? undefined : command;
}

export function report(text) {
  for (const notice of $$(".last-change")) {
    notice.classList.toggle("absent", !text);
    $("span", notice).textContent = text;
    $("[data-command=undo]", notice).hidden = !steps.length;
  }
}

// Tells `done` of the keys that it worked for, and then throws if it failed for others.
async function post(route, body, done = () => {}) {
  clearProblem();
  const answer = await ask(`page/gallery/${route}`, "POST", body);
  if (answer.done.length) done(answer.done);
  onChanged();
  const [first, ...others] = answer.problems;
  if (first) throw new Error(others.length ? `${first} (and ${others.length} more)` : first);
}

// Each function below takes a subject: `{keys, picture}` for one picture, or `{keys, filters}` for some of a listing.
export const one = (picture) => ({ keys: [picture.key], picture: { ...picture } });

// A farm's names are the user's own. The server's are long, and all look alike.
const named = ({ picture }, keys) => (picture?.in_farm ? picture.name : pictures(keys.length));

function record(text, keys, takeBack) {
  steps.push({ text, key: keys[0], takeBack });
  report(`${text}.`);
}

// Returns a function that gives the value which a key's `mark` has now. `values` are those it may have, the blank first.
async function valuesOf({ picture, filters }, mark, [blank, ...values]) {
  if (picture) return () => picture[mark] || blank;
  const found = new Map();
  for (const value of values) {
    for (const key of await allKeys({ ...filters, [mark]: value })) found.set(key, value);
  }
  return (key) => found.get(key) ?? blank;
}

async function setMark(subject, mark, value) {
  const verbs = VERBS[mark];
  const before = await valuesOf(subject, mark, [...verbs.keys()]);
  await post("marks", { keys: subject.keys, [mark]: value }, (done) => {
    record(`${verbs.get(value)} ${named(subject, done)}`, done, async () => {
      for (const earlier of verbs.keys()) {
        const keys = done.filter((key) => before(key) === earlier);
        if (keys.length) await post("marks", { keys, [mark]: earlier });
      }
    });
  });
}

export const star = (subject, starred) => setMark(subject, "starred", starred);
export const judge = (subject, verdict) => setMark(subject, "verdict", verdict);

const move = (subject, verb, route, inverse) =>
  post(route, { keys: subject.keys }, (keys) => record(`${verb} ${named(subject, keys)}`, keys, () => post(inverse, { keys })));

export const trash = (subject) => move(subject, "Deleted", "delete", "restore");
export const restore = (subject) => move(subject, "Restored", "restore", "delete");

// Returns whether the user agreed.
export async function purge(subject) {
  if (!confirm(`Delete ${named(subject, subject.keys)} for good? This cannot be undone.`)) return false;
  await post("purge", { keys: subject.keys }, (keys) => {
    steps.length = 0; // or Undo would seem to be about this
    report(`Deleted ${named(subject, keys)} for good.`);
  });
  return true;
}

// Returns the key of the first picture that it changed, if there was something to undo.
export async function undo() {
  const step = steps.pop();
  if (!step) return null;
  try {
    await step.takeBack();
  } catch (error) {
    if (error instanceof Unavailable) steps.push(step);
    throw error;
  }
  report(`Undone: ${step.text}.`);
  return step.key;
}

export async function saveArchive({ keys }) {
  clearProblem();
  const archive = await ask("page/gallery/archives", "POST", { keys });
  Object.assign(document.createElement("a"), { href: url(archive.url), download: "" }).click();
}
