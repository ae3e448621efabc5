// A mask is a list of edits: strokes {erase, width, points} in the picture's own pixels, {file} and {clear}.
// The server draws them at full size, since a phone has no canvas as large as its photos.

import { uploadUrl } from "./server.js";

const COLOURS = ["#ff2d78", "#ffffff"];
const STRIPES = 120;
const files = new Map();

// A file, like Clear, replaces all that came before it.
function effective(edits = []) {
  const start = edits.findLastIndex((edit) => !edit.points);
  return { file: edits[start]?.file ?? null, strokes: edits.slice(start + 1) };
}

// Returns the mask as the server takes it, or null if nothing was painted.
export function maskOf(picture) {
  const mask = effective(picture.mask);
  return mask.file || mask.strokes.some((stroke) => !stroke.erase) ? mask : null;
}

// Stripes show on any picture, which one colour does not.
function stripes(context, { width, height }) {
  const side = (width + height) / 2;
  const gradient = context.createLinearGradient(0, 0, side, side);
  for (let index = 0; index < STRIPES; index++) {
    for (const end of [index, index + 1]) gradient.addColorStop(end / STRIPES, COLOURS[index % 3 ? 0 : 1]);
  }
  return gradient;
}

// Draws the stroke from one of its points on.
export function drawStroke(canvas, picture, { erase, width, points }, from = 0) {
  const context = canvas.getContext("2d");
  context.setTransform(canvas.width / picture.width, 0, 0, canvas.height / picture.height, 0, 0);
  context.globalCompositeOperation = erase ? "destination-out" : "source-over";
  context.strokeStyle = context.fillStyle = stripes(context, picture);
  Object.assign(context, { lineWidth: width, lineCap: "round", lineJoin: "round" });
  context.beginPath();
  context.arc(...points[from], width / 2, 0, 2 * Math.PI);
  context.fill();
  context.beginPath();
  for (const point of points.slice(from)) context.lineTo(...point);
  context.stroke();
}

export function drawMask(canvas, picture, side) {
  const scale = side / Math.max(picture.width, picture.height);
  canvas.width = Math.ceil(picture.width * scale); // which also clears it
  canvas.height = Math.ceil(picture.height * scale);
  const { file, strokes } = effective(picture.mask);
  if (file) {
    const src = maskUrl(file, picture);
    if (!files.has(src)) files.set(src, Object.assign(new Image(), { src }));
    const image = files.get(src);
    if (!image.complete) image.addEventListener("load", () => drawMask(canvas, picture, side));
    else if (image.naturalWidth) drawFile(canvas, image);
  }
  for (const stroke of strokes) drawStroke(canvas, picture, stroke);
}

// The mask file is fetched again when it is next drawn.
export const forgetFile = (file, picture) => files.delete(maskUrl(file, picture));

// What a transparent mask marks depends on the picture that it lies over.
export const maskUrl = (file, picture) => `${uploadUrl(file, "mask")}?of=${picture.id}`;

function drawFile(canvas, image) {
  const context = canvas.getContext("2d");
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  Object.assign(context, { globalCompositeOperation: "source-in", fillStyle: stripes(context, canvas) });
  context.fillRect(0, 0, canvas.width, canvas.height);
}
