// A mask is a list of edits: strokes {erase, width, points} in the picture's own pixels, {file} and {clear}.
// The server draws them at full size, since a phone has no canvas as large as its photos.

import { uploadUrl } from "./server.js";

const COLOUR = "#ff2d78";
const files = new Map();

// A file, like Clear, replaces all that came before it.
function effective(edits = []) {
  const start = edits.findLastIndex((edit) => !edit.points);
  return { file: edits[start]?.file ?? null, strokes: edits.slice(start + 1) };
}

// As the server takes it, or null if nothing was painted.
export function maskOf(picture) {
  const mask = effective(picture.mask);
  return mask.file || mask.strokes.some((stroke) => !stroke.erase) ? mask : null;
}

// Draws the stroke from one of its points on.
export function drawStroke(canvas, picture, { erase, width, points }, from = 0) {
  const context = canvas.getContext("2d");
  context.setTransform(canvas.width / picture.width, 0, 0, canvas.height / picture.height, 0, 0);
  context.globalCompositeOperation = erase ? "destination-out" : "source-over";
  Object.assign(context, { strokeStyle: COLOUR, fillStyle: COLOUR, lineWidth: width, lineCap: "round", lineJoin: "round" });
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
    if (!files.has(file.id)) files.set(file.id, Object.assign(new Image(), { src: uploadUrl(file, "mask") }));
    const image = files.get(file.id);
    if (!image.complete) image.addEventListener("load", () => drawMask(canvas, picture, side));
    else if (image.naturalWidth) drawFile(canvas, image);
  }
  for (const stroke of strokes) drawStroke(canvas, picture, stroke);
}

function drawFile(canvas, image) {
  const context = canvas.getContext("2d");
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  Object.assign(context, { globalCompositeOperation: "source-in", fillStyle: COLOUR });
  context.fillRect(0, 0, canvas.width, canvas.height);
}
