// The size that a start picture is redrawn at, and whether a size would crop a picture.

const MAX_SIDE = 8192;
const MM_PER_INCH = 25.4;
const PAPERS = { A5: [148, 210], A4: [210, 297], A3: [297, 420], Letter: [215.9, 279.4] };
const CROP_NOTICED = 0.02;

const times = (scale) => [`${scale}×`, () => scale];
// The whole picture fits on the sheet, which is turned to suit it.
const paper = (name, dpi) => [
  `${name} at ${dpi} dpi`,
  ({ width, height }) => {
    const [short, long] = PAPERS[name].map((side) => (side / MM_PER_INCH) * dpi);
    return Math.min(short / Math.min(width, height), long / Math.max(width, height));
  },
];

// Each name has a function that returns the scale for a picture.
export const PRINT_SIZES = new Map([
  times(2),
  times(4),
  ...["A5", "A4", "Letter"].flatMap((name) => [paper(name, 300), paper(name, 600)]),
  paper("A3", 300),
]);

export function printSize(name, picture) {
  const scale = Math.min(PRINT_SIZES.get(name)(picture), MAX_SIDE / Math.max(picture.width, picture.height));
  const side = (length) => Math.round(length * scale);
  return { width: side(picture.width), height: side(picture.height) };
}

// The shapes that a start picture can be extended to, each with its width over its height.
export const SHAPES = new Map(
  [[21, 9], [16, 9], [3, 2], [4, 3], [1, 1], [3, 4], [2, 3], [9, 16]].map(([width, height]) => [`${width}:${height}`, width / height]),
);

// Returns the smallest size of that shape that holds the picture, or else the largest that is allowed.
export function extendedSize(name, picture) {
  const ratio = SHAPES.get(name);
  const width = Math.min(Math.max(picture.width, picture.height * ratio), MAX_SIDE, MAX_SIDE * ratio);
  return { width: Math.round(width), height: Math.round(width / ratio) };
}

export const crops = (size, picture) =>
  Math.abs(Math.log((size.width * picture.height) / (size.height * picture.width))) > CROP_NOTICED;

export const dimensions = ({ width, height }) => `${width}×${height}`;

// An upscale takes a scale or a size, so typing one clears the other.
const RIVALS = {
  "upscale-scale": ["upscale-width", "upscale-height"],
  "upscale-width": ["upscale-scale"],
  "upscale-height": ["upscale-scale"],
};

export const rivalsOf = (flag) => RIVALS[flag] ?? [];
