// The figures of a diff: its classes, its scores and how far matched boxes differ.

import { card, classTable, plotFrame } from "./charts.js";
import { labelOf } from "./data.js";
import { clamp, html, number, svg } from "./dom.js";
import { CHANGE_KINDS } from "./kinds.js";
import { eachItem, totalOf } from "./selection.js";
import { go, showImages } from "./state.js";

const MOST_POINTS = 3000;

/**
 * @param {Scene} scene
 * @param {string[]} words The kinds of change that can occur.
 */
export function diffFigures(scene, words) {
  return [
    diffClassCard(scene, words),
    scene.panel.settings.comparesScores && scoresCard(scene),
    spreadCard(scene.panel),
  ];
}

/**
 * @param {Scene} scene
 * @param {string[]} words
 */
function diffClassCard(scene, words) {
  const { panel } = scene;
  const { classes, classesB, above } = panel.columns;
  /** @type {Map<number, Record<string, number>>} */
  const byClass = new Map();
  /**
   * @param {number} id
   * @param {string} key
   */
  function add(id, key) {
    const totals = byClass.get(id) ?? {};
    totals[key] = (totals[key] ?? 0) + 1;
    byClass.set(id, totals);
  }
  eachItem(scene, (item, word) => {
    add(classes[item], word);
    if (above[item] & 1) add(classes[item], "A");
    if (above[item] & 2) add(classesB[item], "B");
  });
  const changed = words.filter((word) => word !== "unchanged");
  const differences = (/** @type {Record<string, number>} */ totals) => totalOf(totals, panel.settings.counted ?? []);
  const rows = [...byClass]
    .sort(([, a], [, b]) => differences(b) - differences(a) || (b.A ?? 0) - (a.A ?? 0))
    .map(([id, totals]) => ({
      id,
      cells: [labelOf(panel, id), ...["A", "B", ...changed].map((key) => totals[key] ?? 0)],
    }));
  const columns = [
    { title: "Class" },
    ...["A", "B"].map((title) => ({ title, help: `The boxes of ${title}` })),
    ...changed.map((word) => ({ title: CHANGE_KINDS[word].label, help: CHANGE_KINDS[word].help, group: word })),
  ];
  const table = classTable(scene.state, columns, rows, (id, show) => showImages({ classes: [id], show }));
  return card("By class", "Click a row for its changes, a count for those images alone, or a heading to sort.", [
    table,
  ]);
}

/** @param {Scene} scene */
function scoresCard(scene) {
  const { scoresA, scoresB, classes } = scene.panel.columns;
  const { frame, x, y } = plotFrame("score in A", "score in B");
  const conf = scene.thresholds.conf ?? 0;
  const guides = `M${x(0)} ${y(0)}L${x(1)} ${y(1)}M${x(conf)} ${y(0)}V${y(1)}M${x(0)} ${y(conf)}H${x(1)}`;
  frame.append(svg("path", { class: "guide", d: guides }));
  const total = totalOf(scene.totals, scene.panel.kinds);
  const every = Math.ceil(total / MOST_POINTS);
  let seen = 0;
  eachItem(scene, (item, word, image) => {
    if (!scene.isChosen(item) || seen++ % every) return;
    const [cx, cy] = [x(clamp(scoresA[item], 0, 1)), y(clamp(scoresB[item], 0, 1))];
    const onclick = () => go({ image: image.id, item: item - image.first });
    const title = svg(
      "title",
      {},
      `${labelOf(scene.panel, classes[item])}, ${word}: ${scoresA[item]} → ${scoresB[item]}`,
    );
    const colour = word === "unchanged" ? "var(--faint)" : CHANGE_KINDS[word].colour;
    frame.append(svg("circle", { cx, cy, r: 2.6, "--colour": colour, onclick }, title));
  });
  let help = "A side without the box has 0. Click a point for its image.";
  if (every > 1) help += ` One in ${number(every)} of the ${number(total)} boxes is plotted.`;
  return card("Score against score", help, [frame], false);
}

/** @param {Panel} panel */
function spreadCard({ settings }) {
  const names = {
    score_drift: "Score, B − A",
    overlap: "Overlap (IoU)",
    shift: "Edge shift, in pixels",
    shape_likeness: settings.measure,
  };
  const rows = Object.entries(names).flatMap(([key, name]) => {
    const spread = settings.statistics?.[key];
    if (!spread) return [];
    const cells = ["p10", "p50", "p90"].map((at) => html("td", {}, spread[at].toFixed(key === "shift" ? 1 : 3)));
    return html("tr", {}, html("td", {}, name), cells);
  });
  const head = html(
    "tr",
    {},
    ["Percentile", "10th", "50th", "90th"].map((title) => html("th", {}, title)),
  );
  const help = "How far the boxes that both sides have differ, over all images at the verdict's threshold.";
  return rows.length > 0 && card("Matched boxes", help, [html("table", {}, head, rows)], false);
}
