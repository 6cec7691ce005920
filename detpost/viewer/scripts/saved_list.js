// Where the sources are now, and the list of the shown images that a user can save.

import { bytesOf, DATA, keyOf } from "./data.js";
import { counted, html, toast } from "./dom.js";

const MOST_PROBES = 3;
/** @type {Map<number, Promise<Root | null>>} */
const locatedRoots = new Map();

/**
 * Tell whether an address holds an image of this size.
 * @param {string} url
 * @param {Point | undefined} size
 * @returns {Promise<boolean>}
 */
export function holdsImage(url, size) {
  return new Promise((resolve) => {
    const onload = () => resolve(probe.naturalWidth === size?.[0] && probe.naturalHeight === size[1]);
    const probe = html("img", { src: url, onload, onerror: () => resolve(false) });
  });
}

/**
 * Tell whether there is a file of any kind at an address. A page on the disk may not fetch, but it may load a file
 * in advance as if for a script, which is never run.
 * @param {string} url
 * @returns {Promise<boolean>}
 */
function holdsFile(url) {
  return new Promise((resolve) => {
    const events = { onload: () => resolve(true), onerror: () => resolve(false) };
    document.head.append(html("link", { rel: "preload", as: "script", href: url, ...events }));
  });
}

/**
 * Find a folder of sources: moved together with the page, or else at its old place. null means at neither.
 * @param {Panel} panel
 * @param {number} index
 * @returns {Promise<Root | null>}
 */
async function findRoot(panel, index) {
  const old = DATA.roots[index];
  const near = new URL(old.relative ?? old.url, location.href);
  if (bytesOf(near.href).join() === bytesOf(old.url).join()) return old;
  const host = near.host && `//${near.host}`;
  const moved = { ...old, url: near.href, path: host + near.pathname.replace(/^\/(?=[A-Za-z]:)/, "") };
  const probes = panel.images.filter((image) => image.hasSource && (image.root ?? 0) === index).slice(0, MOST_PROBES);
  for (const root of [near.protocol === "file:" ? moved : { ...moved, path: old.path }, old]) {
    for (const image of probes) {
      if (await holdsImage(root.url + keyOf(image), image.size)) return root;
    }
    if (!probes.length && old.probe && (await holdsFile(root.url + old.probe))) return root;
  }
  return null;
}

/**
 * @param {Panel} panel
 * @param {PageImage} image
 */
export function rootOf(panel, { root = 0 }) {
  if (!DATA.roots[root]) return Promise.resolve(null);
  const located = locatedRoots.get(root) ?? findRoot(panel, root);
  locatedRoots.set(root, located);
  return located;
}

/**
 * Return an image for each file to list. A video is listed once. People delete what is empty, so there it must have
 * been run to its end with nothing found.
 * @param {Scene} scene
 */
export function listedImages({ shown, group, panel }) {
  const listed = new Map(shown.map((image) => [keyOf(image), image]));
  if (group.id === "empty") {
    const empty = new Set(shown);
    for (const image of panel.images) {
      const isPartlyRun = image.frame !== undefined && !panel.settings.wholeVideos;
      if (isPartlyRun || !empty.has(image)) listed.delete(keyOf(image));
    }
  }
  return [...listed.values()];
}

/** @param {Scene} scene */
export async function saveList(scene) {
  const images = listedImages(scene);
  const roots = await Promise.all(images.map((image) => rootOf(scene.panel, image)));
  const paths = images.map((image, at) => (roots[at]?.path ?? "") + keyOf(image));
  // `detpost -` and `xargs -0` take NUL for the end of a path, which a name with a line break needs.
  const end = paths.some((path) => /%0[AD]/.test(path)) ? "%00" : "%0A";
  const href = URL.createObjectURL(new Blob([bytesOf(paths.join(end) + end)], { type: "text/plain" }));
  html("a", { href, download: "list.txt" }).click();
  const saved = `Saved ${counted(paths.length, "path")} as list.txt.`;
  toast(roots.includes(null) ? `${saved} They are relative to the images' folder.` : saved);
}
