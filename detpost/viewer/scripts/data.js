// The page's data: its panels, their boxes, which load when they are seen, and the addresses of its images.

import { byId, html } from "./dom.js";

/** @type {PageData} */
export const DATA = JSON.parse(byId("data").textContent ?? "");

const MOST_CHUNKS = 200;
/** @type {Map<string, Promise<PackedMark[][][]>>} */
const loadedChunks = new Map();

/**
 * Undo `packed` of document.py.
 * @param {string} text
 */
function unpack(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let at = 0; at < letters.length; at++) bytes[at] = letters.charCodeAt(at);
  return new Response(new Response(bytes).body?.pipeThrough(new DecompressionStream("deflate"))).json();
}

/**
 * @param {PanelData} data
 * @returns {Promise<Panel>}
 */
export async function loadPanel(data) {
  /** @type {Columns} */
  const columns = await unpack(data.columns);
  /** @type {Map<string, PageImage>} */
  const imagesById = new Map();
  let first = 0;
  const images = data.images.map((row, index) => {
    const id = imagesById.has(row.title) ? `${row.title}~${index}` : row.title;
    const image = Object.assign(row, { index, first, id, count: 0, best: 0, countBelow: 0, bestBelow: 0 });
    imagesById.set(id, image);
    first += row.items;
    return image;
  });
  return {
    ...data,
    images,
    columns,
    byId: imagesById,
    byName: columns.byName.map((index) => images[index]),
    classes: new Map(data.classes.map(([id, label, colour]) => [id, { label, colour }])),
    classFigures: data.settings.classFigures ? await unpack(data.settings.classFigures) : null,
  };
}

/**
 * @param {Panel} panel
 * @param {number} classId
 */
export function labelOf(panel, classId) {
  return panel.classes.get(classId)?.label ?? String(classId);
}

/** Say that the gallery's folder is not all there. */
export function reportLostFiles() {
  if (document.getElementById("lost-files")) return;
  const folder = new TextDecoder().decode(bytesOf(DATA.folder ?? ""));
  const text = `Files of ${folder} are missing. That folder must lie beside this page; repeat the command to write it again.`;
  byId("report").append(html("p", { id: "lost-files", class: "note unsure" }, text));
}

/**
 * A page on the disk may not fetch, so each file of boxes is a script that hands over its text.
 * @param {string} name
 * @returns {Promise<string>}
 */
function chunkFile(name) {
  return new Promise((resolve, reject) => {
    const finish = () => {
      script.remove();
      if (script.dataset.chunk) resolve(script.dataset.chunk);
      else reject(new Error(`${name}.js is missing`));
    };
    const script = html("script", { src: `${DATA.folder}/${name}.js`, onload: finish, onerror: finish });
    document.head.append(script);
  });
}

/** @param {string} chunk */
async function loadChunk(chunk) {
  try {
    return await unpack(DATA.folder ? await chunkFile(chunk) : chunk);
  } catch {
    reportLostFiles();
    return [];
  }
}

/**
 * Return the marks of each of an image's items.
 * @param {Panel} panel
 * @param {PageImage} image
 * @returns {Promise<Mark[][]>}
 */
export async function marksOf(panel, image) {
  const chunk = panel.chunks[Math.floor(image.index / panel.perChunk)];
  if (!chunk || !image.items) return [];
  const loading = loadedChunks.get(chunk) ?? loadChunk(chunk);
  loadedChunks.delete(chunk); // so that it counts as the newest
  loadedChunks.set(chunk, loading);
  if (loadedChunks.size > MOST_CHUNKS) loadedChunks.delete(loadedChunks.keys().next().value ?? "");
  /** @type {PackedMark[][]} */
  const items = (await loading)[image.index % panel.perChunk] ?? [];
  return items.map((marks) =>
    marks.map(([side, classId, score, left, top, right, bottom, details]) => ({
      side,
      classId,
      score,
      box: [left, top, right, bottom],
      ...details,
    })),
  );
}

/**
 * @param {PageImage} image
 * @param {boolean} large
 */
export function previewUrl(image, large) {
  if (!image.preview) return undefined;
  if (DATA.embedded) return DATA.embedded[image.preview];
  return `${DATA.folder}/${image.preview}${large && image.hasCopy ? "-large" : ""}.jpg`;
}

/** @param {PageImage} image */
export function isLeftOut(image) {
  return !image.preview && image.error === undefined && !image.problem;
}

/**
 * Say why an image has no preview.
 * @param {PageImage} image
 */
export function whyBlank(image) {
  if (image.error !== undefined) return image.error;
  return image.problem ? `No image: ${image.problem}` : "Not embedded in this file";
}

/**
 * Return an image's key, percent-encoded.
 * @param {PageImage} image
 */
export function keyOf(image) {
  image.path ??= image.title.split("/").map(encodeURIComponent).join("/");
  return image.path;
}

/**
 * Undo percent-encoding. The bytes of a path need not be UTF-8.
 * @param {string} quoted
 */
export function bytesOf(quoted) {
  const letters = quoted.replace(/%([0-9A-F]{2})/gi, (_, digits) => String.fromCharCode(Number.parseInt(digits, 16)));
  return Uint8Array.from(letters, (letter) => letter.charCodeAt(0));
}
