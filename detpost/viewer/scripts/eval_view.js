// The views of an evaluation: its mistakes, and its suspect labels.

import { labelOf } from "./data.js";
import { figure, html, number, scoreText } from "./dom.js";
import { evalFigures, FALSE_KINDS, ratesOf } from "./eval_figures.js";
import { kindGroups, MISTAKE_KINDS, SUSPECT_KINDS } from "./kinds.js";
import { cellCode, NO_CLASS } from "./selection.js";
import { go } from "./state.js";
import { scoreTest, slidThreshold, slidTo } from "./thresholds.js";

/** @type {NonNullable<View["sides"]>} */
const EVAL_SIDES = { names: ["Model", "Ground truth"], dashed: 1, first: "overlay" };

/**
 * @param {Panel} panel
 * @returns {View}
 */
export function evalView(panel) {
  const mistakes = ["missed", ...FALSE_KINDS];
  /** @type {Group[]} */
  const groups = [
    { id: "mistakes", label: "Any mistake", kinds: mistakes },
    ...kindGroups(MISTAKE_KINDS, ["missed"]),
    { id: "false", label: "Any false box", kinds: FALSE_KINDS },
    ...kindGroups(MISTAKE_KINDS, ["background", "wrong-class", "poor-location", "duplicate", "right"]),
    {
      id: "failed",
      label: "Failed images",
      help: "Their objects count as missed.",
      kinds: mistakes,
      isRare: true,
      holds: (image) => image.error !== undefined,
    },
    { id: "all", label: "All images", kinds: mistakes, holds: () => true },
  ];
  return {
    kinds: MISTAKE_KINDS,
    groups: () => groups,
    firstGroup: () => "mistakes",
    orders: {
      most: "Most mistakes first",
      surest: "Highest score first",
      fewest: "Fewest mistakes first",
      name: "Name",
      reverse: "Name, reversed",
    },
    noun: ["mistake", "mistakes"],
    sliderLabel: "Score above",
    sides: EVAL_SIDES,
    kindsAt: (thresholds) => outcomesAt(panel, thresholds),
    cellsAt: (kinds) => confusionCells(panel, kinds),
    whyMissed: (image, place) => seenAs(panel, image, place),
    readout: ratesReadout,
    figures: evalFigures,
  };
}

/**
 * An object is missed unless the box that hit it passes.
 * @param {Panel} panel
 * @param {Thresholds} thresholds
 */
function outcomesAt(panel, thresholds) {
  const [right, missed, found, crowd] = ["right", "missed", "found", "crowd"].map((word) => panel.kinds.indexOf(word));
  const { kinds: stored, partners } = panel.columns;
  const passes = scoreTest(panel, thresholds);
  const kinds = new Int8Array(stored);
  for (const image of panel.images) {
    for (let item = image.first; item < image.first + image.items; item++) {
      if (stored[item] === missed || stored[item] === crowd) continue;
      if (!passes(item)) kinds[item] = -1;
      else if (stored[item] === right) kinds[image.first + partners[item]] = found;
    }
  }
  return kinds;
}

/**
 * The rule of `confusions` in evaluation/figures.py: an object that nothing found is confused with the strongest box
 * of another class that lies on it. An image's objects come first, and then its boxes by falling score.
 * @param {Panel} panel
 * @param {Int8Array} kinds
 */
function confusionCells(panel, kinds) {
  const { classes, partners } = panel.columns;
  const cells = new Float64Array(kinds.length).fill(-1);
  for (const image of panel.images) {
    for (let item = image.first; item < image.first + image.items; item++) {
      if (kinds[item] < 0) continue;
      const word = panel.kinds[kinds[item]];
      if (word === "missed") cells[item] = cellCode(classes[item], NO_CLASS);
      if (word === "right") cells[item] = cellCode(classes[item], classes[item]);
      if (!FALSE_KINDS.includes(word)) continue;
      const object = image.first + partners[item];
      const isConfused = partners[item] >= 0 && cells[object] >= 0 && classes[object] !== classes[item];
      if (isConfused) cells[object] = -1;
      cells[item] = cellCode(isConfused ? classes[object] : NO_CLASS, classes[item]);
    }
  }
  return cells;
}

/**
 * Say what the model made of an object: a box that the threshold hides, or else its strongest one of another class.
 * @param {Panel} panel
 * @param {PageImage} image
 * @param {number} place The object's, among the image's items.
 */
function seenAs(panel, image, place) {
  const { kinds, classes, scores, partners } = panel.columns;
  const items = Array.from({ length: image.items }, (_, at) => image.first + at);
  const [box] = ["right", "wrong-class"].flatMap((word) =>
    items.filter((item) => partners[item] === place && panel.kinds[kinds[item]] === word),
  );
  if (box === undefined) return undefined;
  return `seen as ${labelOf(panel, classes[box])} ${panel.settings.hasScores ? scoreText(scores[box]) : ""}`;
}

/** @param {Scene} scene */
function ratesReadout(scene) {
  const rates = ratesOf(scene.totals);
  /** @type {[string, number, string][]} */
  const shown = [
    ["Precision", rates.precision, "The share of the boxes that are right"],
    ["Recall", rates.recall, "The share of the objects that were found"],
    ["F1", rates.f1, "The harmonic mean of precision and recall"],
  ];
  const tiles = shown.map(([name, value, title]) =>
    html("div", { title }, html("dt", {}, name), html("dd", {}, figure(value))),
  );
  const counts = `${number(rates.right)} right, ${number(rates.wrong)} false, ${number(rates.missed)} missed`;
  return [
    html("dl", { class: "tiles" }, tiles),
    html("small", { id: "counts", title: "A box is right if it overlaps its object by an IoU of 0.5 or more" }, counts),
    bestThreshold(scene),
  ];
}

/**
 * Offer the threshold with the best F1, where it is known for what the rates are of: one class or all, in all images.
 * @param {Scene} scene
 */
function bestThreshold(scene) {
  const { panel, state, thresholds } = scene;
  let best = null;
  if (state.classes.length === 1) best = panel.classFigures?.figures[state.classes[0]]?.[3] ?? null;
  else if (!state.classes.length && !thresholds.byClass.size) best = panel.settings.best?.conf ?? null;
  if (best === null || state.search) return null;
  if (best === slidThreshold(scene)) return html("small", {}, "This threshold has the best F1.");
  return html("button", { class: "link", onclick: () => go(slidTo(scene, best)) }, `Go to the best F1, at ${best}`);
}

/**
 * @param {Panel} panel
 * @returns {View}
 */
export function suspectsView(panel) {
  const suspects = Object.keys(SUSPECT_KINDS).filter((word) => word !== "label");
  const groups = [{ id: "suspects", label: "Any suspect", kinds: suspects }, ...kindGroups(SUSPECT_KINDS, suspects)];
  const { kinds, scores } = panel.columns;
  const label = panel.kinds.indexOf("label");
  const advice =
    "Likely errors of the ground truth, ranked by how strongly the model contradicts them. Dashed boxes are labels, " +
    "and solid ones the model's. No label has been changed.";
  return {
    kinds: SUSPECT_KINDS,
    groups: () => groups,
    firstGroup: () => "suspects",
    orders: { surest: "Likeliest first", most: "Most suspects first", name: "Name", reverse: "Name, reversed" },
    noun: ["suspect label", "suspect labels"],
    sliderLabel: "Suspicion above",
    sides: EVAL_SIDES,
    kindsAt: ({ conf }) =>
      new Int8Array(kinds).map((kind, item) => (kind === label || scores[item] > (conf ?? 0) ? kind : -1)),
    readout: () => [html("small", {}, advice)],
  };
}
