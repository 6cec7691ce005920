// Apply the filters to a panel: which images are shown, in which order, and every count.

import { labelOf } from "./data.js";
import { thresholdsOf } from "./thresholds.js";

/** The class of a missed object's prediction, and of a false box's ground truth. */
export const NO_CLASS = -1;
const CELL_BASE = 2 ** 24;

/**
 * @param {number} truth
 * @param {number} predicted
 */
export function cellCode(truth, predicted) {
  return (truth + 1) * CELL_BASE + predicted + 1;
}

/** @param {number} code */
export function cellClasses(code) {
  return [Math.floor(code / CELL_BASE) - 1, (code % CELL_BASE) - 1];
}

/**
 * @param {Panel} panel
 * @param {number[]} cell
 */
export function cellName(panel, [truth, predicted]) {
  if (truth === NO_CLASS) return `false ${labelOf(panel, predicted)}`;
  if (predicted === NO_CLASS) return `${labelOf(panel, truth)} missed`;
  if (truth === predicted) return `${labelOf(panel, truth)} found`;
  return `${labelOf(panel, truth)} taken for ${labelOf(panel, predicted)}`;
}

/**
 * Each order compares two images. Those without an item above the threshold come last, ordered by their items under
 * it, so that the nearest misses lead among the empty images.
 * @type {Record<string, (a: PageImage, b: PageImage) => number>}
 */
const ORDERS = {
  surest: (a, b) => (a.count ? b.best - a.best : b.bestBelow - a.bestBelow),
  doubtful: (a, b) => (a.count ? a.best - b.best : a.bestBelow - b.bestBelow),
  most: (a, b) => (a.count ? b.count - a.count : b.countBelow - a.countBelow),
  fewest: (a, b) => (a.count ? a.count - b.count : a.countBelow - b.countBelow),
};

/**
 * @param {View} view
 * @param {State} state
 */
export function orderOf(view, state) {
  return Object.hasOwn(view.orders, state.order) ? state.order : Object.keys(view.orders)[0];
}

/**
 * @param {Panel} panel
 * @param {View} view
 * @param {State} state
 * @returns {Scene}
 */
export function sceneOf(panel, view, state) {
  const thresholds = thresholdsOf(panel.settings, state);
  const kinds = view.kindsAt(thresholds);
  const groups = view.groups(state);
  const [group] = [state.show, view.firstGroup(state)].flatMap((id) => groups.filter((other) => other.id === id));
  const { classes, classesB } = panel.columns;
  const chosen = new Set(state.classes);
  const isFocusKind = panel.kinds.map((word) => group.kinds.includes(word));
  /** @type {Scene} */
  const scene = {
    panel,
    view,
    state,
    thresholds,
    kinds,
    group,
    groups,
    named: namedImages(panel, state.search),
    shown: [],
    totals: {},
    groupCounts: groups.map(() => 0),
    classCounts: new Map(),
    isChosen: (item) => !chosen.size || chosen.has(classes[item]) || chosen.has(classesB?.[item]),
    isInFocus: (item) => kinds[item] >= 0 && isFocusKind[kinds[item]] && (group.only?.(item) ?? true),
  };
  if (state.cell.length === 2 && view.cellsAt) {
    const cells = view.cellsAt(kinds);
    const code = cellCode(state.cell[0], state.cell[1]);
    scene.group = { id: "", label: cellName(panel, state.cell), kinds: [] };
    scene.isInFocus = (item) => cells[item] === code;
  }
  countScene(scene);
  sortImages(scene.shown, orderOf(view, state));
  return scene;
}

/**
 * @param {Panel} panel
 * @param {string} search
 */
function namedImages(panel, search) {
  const sought = search.trim().toLowerCase().normalize();
  if (!sought) return panel.byName;
  return panel.byName.filter((image) => {
    image.searchText ??= image.title.toLowerCase().normalize();
    return image.searchText.includes(sought);
  });
}

/** Counts the images of each class, given their items image by image. Arrays are several times quicker than maps. */
class ClassTally {
  /** @type {number[]} By class id. */
  images = [];
  /** @type {PageImage[]} */
  #lastImages = [];

  /**
   * @param {number} id
   * @param {PageImage} image
   */
  add(id, image) {
    if (this.#lastImages[id] === image) return;
    this.#lastImages[id] = image;
    this.images[id] = (this.images[id] ?? 0) + 1;
  }
}

/** @param {Scene} scene */
function countScene(scene) {
  const { panel, groups, state } = scene;
  const groupKinds = groups.map((group) => group.kinds.map((word) => panel.kinds.indexOf(word)));
  const totals = panel.kinds.map(() => 0);
  const byKind = new Int32Array(totals.length);
  const classes = new ClassTally();
  for (const image of scene.named) {
    countImage(scene, image, byKind.fill(0), classes);
    for (let kind = 0; kind < totals.length; kind++) totals[kind] += byKind[kind];
    for (let at = 0; at < groups.length; at++) {
      const { holds, only } = groups[at];
      let count = 0;
      if (only) count = countItems(scene, image, only);
      else for (const kind of groupKinds[at]) count += byKind[kind];
      scene.groupCounts[at] += holds ? Number(holds(image, count, state)) : count;
    }
    if (scene.group.holds?.(image, image.count, state) ?? image.count > 0) scene.shown.push(image);
  }
  scene.classCounts = new Map(Object.entries(classes.images).map(([id, count]) => [Number(id), count]));
  scene.totals = Object.fromEntries(panel.kinds.map((word, kind) => [word, totals[kind]]));
}

/**
 * Count an image's items that pass the thresholds, the chosen classes and a test.
 * @param {Scene} scene
 * @param {PageImage} image
 * @param {(item: number) => boolean} test
 */
function countItems({ kinds, isChosen }, image, test) {
  let count = 0;
  for (let item = image.first; item < image.first + image.items; item++) {
    if (test(item) && kinds[item] >= 0 && isChosen(item)) count++;
  }
  return count;
}

/**
 * Set an image's counts. Add its items of the chosen classes to `byKind`, and the classes in focus to `seenClasses`.
 * @param {Scene} scene
 * @param {PageImage} image
 * @param {Int32Array} byKind
 * @param {ClassTally} seenClasses
 */
function countImage({ panel, kinds, isChosen, isInFocus }, image, byKind, seenClasses) {
  const { classes, classesB, scores } = panel.columns;
  image.count = image.best = image.countBelow = image.bestBelow = 0;
  for (let item = image.first; item < image.first + image.items; item++) {
    const inFocus = kinds[item] >= 0 && isInFocus(item);
    if (inFocus) seenClasses.add(classes[item], image);
    if (inFocus && classesB && classesB[item] >= 0) seenClasses.add(classesB[item], image);
    if (!isChosen(item)) continue;
    if (kinds[item] < 0) {
      image.countBelow++;
      image.bestBelow = Math.max(image.bestBelow, scores[item]);
      continue;
    }
    byKind[kinds[item]]++;
    if (inFocus) {
      image.count++;
      image.best = Math.max(image.best, scores[item]);
    }
  }
}

/**
 * @param {PageImage[]} images In the order of their names.
 * @param {string} order
 */
function sortImages(images, order) {
  if (order === "reverse") images.reverse();
  const compare = ORDERS[order];
  if (compare) images.sort((a, b) => Number(!a.count) - Number(!b.count) || compare(a, b));
}

/**
 * Call `visit` with each item of the named images that the thresholds let through.
 * @param {Scene} scene
 * @param {(item: number, word: string, image: PageImage) => void} visit
 */
export function eachItem({ named, kinds, panel }, visit) {
  for (const image of named) {
    for (let item = image.first; item < image.first + image.items; item++) {
      if (kinds[item] >= 0) visit(item, panel.kinds[kinds[item]], image);
    }
  }
}

/**
 * @param {Record<string, number>} totals
 * @param {string[]} words
 */
export function totalOf(totals, words) {
  return words.reduce((sum, word) => sum + (totals[word] ?? 0), 0);
}
