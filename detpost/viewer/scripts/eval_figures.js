// The figures of an evaluation. All but AP follow the threshold and the filters.

import { card, classTable, linePlot } from "./charts.js";
import { labelOf } from "./data.js";
import { figure, html } from "./dom.js";
import { matrixCard } from "./matrix.js";
import { eachItem, totalOf } from "./selection.js";
import { showImages } from "./state.js";

export const FALSE_KINDS = ["background", "duplicate", "wrong-class", "poor-location"];

/** @type {Record<string, string>} */
const COCO_SCOPES = {
  "": "IoU 0.5 to 0.95",
  50: "IoU 0.5",
  75: "IoU 0.75",
  s: "small objects",
  m: "medium objects",
  l: "large objects",
  1: "1 box an image",
  10: "10 boxes",
  100: "100 boxes",
};

/** @param {Record<string, number>} totals */
export function ratesOf(totals) {
  const [right, wrong, missed] = [["right"], FALSE_KINDS, ["missed"]].map((words) => totalOf(totals, words));
  const [precision, recall] = [right / (right + wrong), right / (right + missed)];
  return { right, wrong, missed, precision, recall, f1: (2 * right) / (2 * right + wrong + missed) };
}

/** @param {Scene} scene */
export function evalFigures(scene) {
  return [cocoCard(scene.panel), recallCard(scene), thresholdCard(scene), evalClassCard(scene), matrixCard(scene)];
}

/** @param {Panel} panel */
function cocoCard({ settings }) {
  const byShape = Object.entries(settings.coco ?? {});
  const parts = byShape.flatMap(([shape, figures]) => {
    const tiles = Object.entries(figures).map(([key, value]) =>
      html(
        "div",
        {},
        html("dt", {}, key),
        html("dd", {}, figure(value)),
        html("dd", { class: "scope" }, COCO_SCOPES[key.slice(2)]),
      ),
    );
    return [byShape.length > 1 && html("h3", {}, shape), html("dl", { class: "tiles coco" }, tiles)];
  });
  const [top1, top5] = ["1", "5"].map((k) => figure(settings.topK?.[k] ?? null));
  const help =
    "AP is average precision and AR average recall, over all images, classes and scores. IoU is the overlap of two " +
    "boxes as a share of their union.";
  const accuracy = `Class accuracy of the boxes on an object: top-1 ${top1}, top-5 ${top5}.`;
  return card("COCO figures", help, [...parts, html("p", { class: "help" }, accuracy)]);
}

/** @param {Scene} scene */
function recallCard({ panel, state }) {
  const all = panel.classFigures?.curves ?? [];
  const chosen = (state.classes.length ? state.classes.map((id) => all[id]) : all).filter((curves) => curves != null);
  /** @type {[string, number[][]][]} */
  const curves = ["IoU 0.5", "IoU 0.75", "mean of IoU 0.5 to 0.95"].map((name, at) => {
    const mean = (/** @type {number} */ step) =>
      chosen.reduce((sum, curve) => sum + curve[at][step], 0) / chosen.length;
    return [name, Array.from({ length: 101 }, (_, step) => [step / 100, mean(step) / 1000])];
  });
  const help = `The mean over ${state.classes.length ? "the chosen" : "all"} classes. AP is the area under it.`;
  return card("Precision against recall", help, linePlot("recall", "precision", curves, null), false);
}

/** @param {Scene} scene */
function thresholdCard(scene) {
  const { panel, named, isChosen, totals, thresholds } = scene;
  if (!panel.settings.hasScores) return card("Against the threshold", "The results have no scores.", [], false);
  // For each hundredth, the boxes that a threshold there is the last to let through.
  const [right, wrong] = [new Int32Array(100), new Int32Array(100)];
  const tallies = panel.kinds.map((word) => (word === "right" ? right : FALSE_KINDS.includes(word) && wrong));
  const { kinds, scores } = panel.columns;
  for (const image of named) {
    for (let item = image.first; item < image.first + image.items; item++) {
      const tally = tallies[kinds[item]];
      if (tally && scores[item] > 0 && isChosen(item)) tally[Math.min(99, Math.ceil(scores[item] * 100) - 1)]++;
    }
  }
  const objects = totals.right + totals.missed;
  const steps = [];
  const above = { right: 0, background: 0, missed: objects };
  for (let step = 99; step >= (panel.settings.lowest ?? 0) * 100; step--) {
    above.right += right[step];
    above.missed -= right[step];
    above.background += wrong[step];
    steps.push({ conf: step / 100, ...ratesOf(above) });
  }
  /** @type {[string, number[][]][]} */
  const curves = [
    ["F1", steps.map((step) => [step.conf, step.f1])],
    ["precision", steps.map((step) => [step.conf, step.precision])],
    ["recall", steps.map((step) => [step.conf, step.recall])],
  ];
  const help = "At IoU 0.5. The upright line is the slider's threshold.";
  return card("Against the threshold", help, linePlot("threshold", "", curves, thresholds.conf), false);
}

/** @param {Scene} scene */
function evalClassCard(scene) {
  const { panel, thresholds } = scene;
  /** @type {Map<number, Record<string, number>>} */
  const byClass = new Map();
  eachItem(scene, (item, word) => {
    const totals = byClass.get(panel.columns.classes[item]) ?? {};
    totals[word] = (totals[word] ?? 0) + 1;
    byClass.set(panel.columns.classes[item], totals);
  });
  const rows = [...byClass]
    .map(([id, totals]) => ({ id, ...ratesOf(totals) }))
    .filter(({ right, wrong, missed }) => right + wrong + missed > 0)
    .sort((a, b) => b.right + b.missed - a.right - a.missed || b.wrong - a.wrong)
    .map(({ id, right, wrong, missed, precision, recall }) => {
      const conf = thresholds.byClass.get(id) ?? thresholds.conf;
      const fixed = panel.classFigures?.figures[id] ?? [];
      return {
        id,
        cells: [labelOf(panel, id), right + missed, conf, right, wrong, missed, precision, recall, ...fixed],
      };
    });
  const asTyped = (/** @type {number | null} */ conf) => String(conf ?? "–");
  const columns = [
    { title: "Class" },
    { title: "Objects" },
    { title: "Above", help: "The threshold that is applied to the class", format: asTyped },
    { title: "Right", group: "right" },
    { title: "False", group: "false" },
    { title: "Missed", group: "missed" },
    ...["Precision", "Recall", "AP", "AP50", "Best F1"].map((title) => ({ title, format: figure })),
    { title: "Best at", help: "The threshold with the best F1, if it rests on enough objects", format: asTyped },
  ];
  const table = classTable(scene.state, columns, rows, (id, show) => showImages({ classes: [id], show }));
  return card("By class", "Click a row for its mistakes, a count for those images alone, or a heading to sort.", [
    table,
  ]);
}
