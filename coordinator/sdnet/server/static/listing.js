// Reads the library's listings a slice at a time. A slice is one answer, so it never holds a picture twice.

import { ask, pictureUrl } from "./server.js";

const PATIENCE_MS = 20_000; // later requests wait for this one, so it must end

const get = (path, query) => ask(`${path}?${new URLSearchParams(query)}`, "GET", undefined, AbortSignal.timeout(PATIENCE_MS));

// A row that was redone has a new picture under the old name.
const replaces = (one, other) => one.in_farm && !one.deleted && one.folder === other.folder && one.path === other.path;

// Indexes count from the start of the whole listing.
export class Slice {
  constructor(filters, offset = 0, count = 0, { pictures = [], total = 0 } = {}) {
    Object.assign(this, { filters, offset, end: offset + count, pictures, total });
  }

  at(index) {
    return this.pictures[index - this.offset];
  }

  // Whether it was asked for the pictures from `first` up to `end`, as far as the listing has them.
  holds(first, end) {
    return this.offset <= Math.max(first, 0) && Math.min(end, this.total) <= this.end;
  }

  // Returns the index of a picture or of its replacement, or null.
  indexOf(picture) {
    let found = this.pictures.findIndex((each) => each.key === picture.key);
    if (found < 0) found = this.pictures.findIndex((each) => replaces(each, picture));
    return found < 0 ? null : this.offset + found;
  }

  // Returns both indexes of the first picture that an earlier slice shares with this one, from `index` on in `direction`.
  firstShared(earlier, index, direction) {
    for (let each = index; earlier.at(each); each += direction) {
      const now = this.indexOf(earlier.at(each));
      if (now !== null) return { from: each, to: now };
    }
    return null;
  }

  // Returns where the picture at `index` of an earlier slice is now, or the one that followed it if it has gone.
  successor(earlier, index) {
    const next = this.firstShared(earlier, index, 1);
    if (next) return next.to;
    const previous = this.firstShared(earlier, index, -1);
    return previous ? previous.to + 1 : index;
  }
}

export async function sliceAt(filters, first, count) {
  const offset = Math.max(first, 0);
  return new Slice(filters, offset, count, await get("page/gallery", { ...filters, offset, count }));
}

// Returns null if the listing lacks the picture.
export async function sliceAround(filters, key, count) {
  const answer = await get("page/gallery", { ...filters, around: key, count });
  return answer.pictures.some((each) => each.key === key) ? new Slice(filters, answer.start, count, answer) : null;
}

// Tells why a picture did not load. Its file may break off after a sound header, or the server may just be away.
export const isDamaged = (key) => fetch(`${pictureUrl(key)}/thumbnail`).then(({ status }) => status === 400, () => false);

export const allKeys = async (filters) => (await get("page/gallery/keys", filters)).keys;
export const facets = () => get("page/gallery/facets", {});
