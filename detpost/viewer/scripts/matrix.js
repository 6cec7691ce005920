// The confusion matrix. A click on a cell shows its images.

import { card } from "./charts.js";
import { labelOf } from "./data.js";
import { html, number } from "./dom.js";
import { cellClasses, cellCode, cellName, eachItem, NO_CLASS } from "./selection.js";
import { showImages } from "./state.js";

const MOST_IN_MATRIX = 100;
const MOST_CONFUSIONS = 12;

/** @param {Scene} scene */
export function matrixCard(scene) {
  const { panel, state } = scene;
  const cells = scene.view.cellsAt?.(scene.kinds) ?? [];
  /** @type {Map<number, number>} */
  const counts = new Map();
  eachItem(scene, (item) => {
    if (cells[item] >= 0) counts.set(cells[item], (counts.get(cells[item]) ?? 0) + 1);
  });
  const filled = [...counts]
    .map(([code, count]) => ({ cell: cellClasses(code), count }))
    .filter(({ cell }) => !state.classes.length || cell.some((id) => state.classes.includes(id)))
    .sort((a, b) => b.count - a.count);
  /** @type {Map<number, number>} */
  const weights = new Map();
  for (const { cell, count } of filled) {
    for (const id of cell) weights.set(id, (weights.get(id) ?? 0) + count);
  }
  const ids = [...weights].filter(([id]) => id !== NO_CLASS).sort((a, b) => b[1] - a[1]);
  const confusions = filled
    .filter(({ cell }) => cell[0] !== cell[1] && !cell.includes(NO_CLASS))
    .slice(0, MOST_CONFUSIONS)
    .map(({ cell, count }) =>
      html(
        "button",
        { class: "chip", onclick: () => showCell(cell) },
        cellName(panel, cell),
        html("b", {}, number(count)),
      ),
    );
  let help =
    "Rows are the ground truth, and columns what the model said. An object that was taken for another class is not under (missed), nor that box under (false). Click a cell for its images.";
  if (ids.length > MOST_IN_MATRIX)
    help += ` It has the ${MOST_IN_MATRIX} commonest classes; choose any other class to see its part.`;
  const shown = ids.slice(0, MOST_IN_MATRIX).map(([id]) => id);
  return card("Confusion matrix", help, [
    html("p", { class: "chips" }, confusions),
    html(
      "div",
      { class: "scroll" },
      matrixTable(panel, shown, new Map(filled.map(({ cell, count }) => [cellCode(cell[0], cell[1]), count]))),
    ),
  ]);
}

/** @param {number[]} cell */
function showCell(cell) {
  showImages({ cell, classes: [] });
}

/**
 * Misses and false boxes come first, so that they stay in sight in a large matrix.
 * @param {Panel} panel
 * @param {number[]} classIds
 * @param {Map<number, number>} counts
 */
function matrixTable(panel, classIds, counts) {
  const ids = [NO_CLASS, ...classIds];
  /**
   * @param {number} id
   * @param {string} edge
   */
  const heading = (id, edge) => html("th", {}, html("span", {}, id === NO_CLASS ? edge : labelOf(panel, id)));
  const rows = ids.map((truth) => {
    const row = ids.map((predicted) => counts.get(cellCode(truth, predicted)) ?? 0);
    const total = row.reduce((sum, count) => sum + count);
    const cells = row.map((count, at) => {
      if (!count) return html("td");
      const cell = [truth, ids[at]];
      const look = { class: truth === ids[at] ? "same" : null, "--share": `${Math.round(14 + (50 * count) / total)}%` };
      const title = `${cellName(panel, cell)}: ${number(count)}`;
      return html("td", {}, html("button", { ...look, title, onclick: () => showCell(cell) }, number(count)));
    });
    return html("tr", {}, heading(truth, "(false)"), cells);
  });
  const head = html(
    "tr",
    {},
    html("th"),
    ids.map((id) => heading(id, "(missed)")),
  );
  return html("table", { id: "matrix" }, html("thead", {}, head), html("tbody", {}, rows));
}
