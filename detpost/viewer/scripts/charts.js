// The parts that the figures are made of: cards, plots and tables that sort.

import { html, number, svg } from "./dom.js";
import { go } from "./state.js";

const PLOT = { left: 44, right: 470, top: 12, bottom: 262, width: 484, height: 302 };

/**
 * @param {string} title
 * @param {string} help
 * @param {Child[]} children
 */
export function card(title, help, children, isWide = true) {
  const heading = [html("h2", {}, title), help && html("p", { class: "help" }, help)];
  return html("section", { class: isWide ? "card wide" : "card" }, heading, children);
}

/**
 * Return a frame with axes from 0 to 1, and the way from values to places in it.
 * @param {string} xTitle
 * @param {string} yTitle
 */
export function plotFrame(xTitle, yTitle) {
  const x = (/** @type {number} */ value) => PLOT.left + value * (PLOT.right - PLOT.left);
  const y = (/** @type {number} */ value) => PLOT.bottom - value * (PLOT.bottom - PLOT.top);
  const label = [yTitle, xTitle].filter(Boolean).join(" against ");
  const frame = svg("svg", {
    class: "plot",
    viewBox: `0 0 ${PLOT.width} ${PLOT.height}`,
    role: "img",
    "aria-label": label,
  });
  for (const tick of [0, 0.2, 0.4, 0.6, 0.8, 1]) {
    frame.append(
      svg("path", { class: "rule", d: `M${x(tick)} ${y(0)}V${y(1)}M${x(0)} ${y(tick)}H${x(1)}` }),
      svg("text", { x: x(tick), y: y(0) + 16 }, String(tick)),
      svg("text", { x: x(0) - 14, y: y(tick) + 4 }, String(tick)),
    );
  }
  frame.append(
    svg("text", { x: x(0.5), y: y(0) + 34 }, xTitle),
    svg("text", { x: -y(0.5), y: 11, transform: "rotate(-90)" }, yTitle),
  );
  return { frame, x, y };
}

/**
 * Return a plot of up to three curves, and its legend.
 * @param {string} xTitle
 * @param {string} yTitle
 * @param {[name: string, points: number[][]][]} curves
 * @param {number | null} marked A value of x.
 */
export function linePlot(xTitle, yTitle, curves, marked) {
  const { frame, x, y } = plotFrame(xTitle, yTitle);
  if (marked !== null) frame.append(svg("path", { class: "guide", d: `M${x(marked)} ${y(0)}V${y(1)}` }));
  const legend = html("p", { class: "legend" });
  curves.forEach(([name, points], at) => {
    const places = points.filter(([, value]) => !Number.isNaN(value)).map(([a, b]) => `${x(a)},${y(b)}`);
    frame.append(svg("polyline", { class: `curve curve${at}`, points: places.join(" ") }));
    const sample = svg("svg", { width: 26, height: 6 }, svg("path", { class: `curve curve${at}`, d: "M0 3h26" }));
    legend.append(html("span", {}, sample, name));
  });
  return [frame, legend];
}

/**
 * @typedef {object} TableColumn
 * @property {string} title
 * @property {string} [help]
 * @property {(value: any) => string} [format]
 * @property {string} [group] The choice under "Show" that a click on its cells makes.
 */

/**
 * Return a table with a row for each class. `state.sort` is a column's title, after a "-" for the rising order.
 * @param {State} state
 * @param {TableColumn[]} columns
 * @param {{ id: number, cells: (string | number | null)[] }[]} rows In their default order.
 * @param {(id: number, group: string) => void} choose
 */
export function classTable(state, columns, rows, choose) {
  const isRising = state.sort.startsWith("-");
  const sorted = columns.findIndex(({ title }) => title === state.sort.replace(/^-/, ""));
  if (sorted >= 0) rows.sort((a, b) => compareCells(a.cells[sorted], b.cells[sorted], isRising));
  const headings = columns.map(({ title, help }, at) => {
    const willRise = at === sorted ? !isRising : at === 0;
    const onclick = () => go({ sort: willRise ? `-${title}` : title });
    const direction = isRising ? "ascending" : "descending";
    const button = html("button", { "data-id": `sort ${title}`, title: help, onclick }, title);
    return html("th", { "aria-sort": at === sorted ? direction : null }, button);
  });
  const body = rows.map(({ id, cells }) => {
    const parts = cells.map((value, at) => {
      const { format = number, group = "" } = columns[at];
      const text = typeof value === "string" ? value : format(/** @type {number} */ (value));
      const isLink = at === 0 || (group && value);
      const onclick = () => choose(id, isLink ? group : "");
      return html(
        "td",
        { class: value === 0 ? "faint" : null, onclick },
        isLink ? html("button", { class: "link" }, text) : text,
      );
    });
    return html("tr", { class: state.classes.includes(id) ? "current" : null }, parts);
  });
  const table = html("table", { id: "by-class" }, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, body));
  return html("div", { class: "scroll" }, table);
}

/**
 * Missing values come last in both directions.
 * @param {string | number | null} a
 * @param {string | number | null} b
 * @param {boolean} isRising
 */
function compareCells(a, b, isRising) {
  const [lacksA, lacksB] = [a, b].map((value) => value === null || Number.isNaN(value));
  if (lacksA || lacksB) return Number(lacksA) - Number(lacksB);
  const rising = typeof a === "string" ? a.localeCompare(String(b), "en", { numeric: true }) : Number(a) - Number(b);
  return isRising ? rising : -rising;
}
