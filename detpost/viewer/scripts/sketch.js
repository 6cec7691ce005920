// Draw a counting line or a region on the large view, and copy its option. Points are in the image's pixels.

import { byId, inputById, svg, toast } from "./dom.js";
import { adjust, getState, go } from "./state.js";

const ARROW_PIXELS = 46;
const FIRST_REGION_NAME = "zone";

/** @param {State} state */
export function isSketching({ tool }) {
  return tool === "line" || tool === "region";
}

/** @param {string} tool */
export function toggleTool(tool) {
  go({ tool: getState().tool === tool ? "" : tool, points: [], name: "" });
}

/**
 * Add a corner. A line that has both its ends starts anew.
 * @param {Point} point
 */
export function addCorner(point) {
  const { tool, points } = getState();
  if (points.slice(-2).join() === point.join()) return;
  go({ points: tool === "line" && points.length >= 4 ? point : [...points, ...point] });
}

/**
 * Draw a line, or a rectangle, in one stroke.
 * @param {Point} start
 * @param {Point} end
 */
export function stroke([x0, y0], [x1, y1]) {
  adjust({ points: getState().tool === "line" ? [x0, y0, x1, y1] : [x0, y0, x1, y0, x1, y1, x0, y1] });
}

/**
 * @param {number[]} points
 * @returns {Point[]}
 */
function cornersOf(points) {
  return Array.from({ length: points.length >> 1 }, (_, at) => [points[2 * at], points[2 * at + 1]]);
}

/**
 * Return the option, or nothing while the line has no length or the region no area.
 * @param {State} state
 */
function optionOf({ tool, points, name }) {
  const [first, ...others] = cornersOf(points);
  const steps = others.map(([x, y]) => [x - first[0], y - first[1]]);
  const word = name.trim().replace(/[^\p{L}\p{N}_.]+/gu, "-"); // which a shell takes without quotes
  if (tool === "line") {
    const hasLength = steps.length === 1 && steps[0].some(Boolean);
    return hasLength ? `--line ${word && `${word}=`}${points}` : "";
  }
  const hasArea = steps.some((a) => steps.some((b) => a[0] * b[1] !== a[1] * b[0]));
  return hasArea ? `--region ${word.replace(/^-/, "") || FIRST_REGION_NAME}=${points}` : "";
}

/**
 * Return the sketch in the pixels of the screen.
 * @param {State} state
 * @param {DOMMatrix} toScreen
 */
export function sketchShapes(state, toScreen) {
  const corners = cornersOf(state.points).map(([x, y]) => toScreen.transformPoint({ x, y }));
  if (!isSketching(state) || !corners.length) return [];
  let d = `M${corners.map(({ x, y }) => `${x} ${y}`).join("L")}${state.tool === "region" ? "Z" : ""}`;
  const words = [];
  if (state.tool === "line" && optionOf(state)) {
    // As `Line.forward` in core/region.py: left to right across a line that is drawn from top to bottom.
    const [start, end] = corners;
    const length = Math.hypot(end.x - start.x, end.y - start.y);
    const [forwardX, forwardY] = [(end.y - start.y) / length, (start.x - end.x) / length];
    const at = (/** @type {number} */ ahead, aside = 0) => [
      (start.x + end.x) / 2 + ahead * forwardX - aside * forwardY,
      (start.y + end.y) / 2 + ahead * forwardY + aside * forwardX,
    ];
    d += `M${at(0)}L${at(ARROW_PIXELS)}M${at(ARROW_PIXELS - 11, 8)}L${at(ARROW_PIXELS)}L${at(ARROW_PIXELS - 11, -8)}`;
    const [x, y] = at(ARROW_PIXELS + 14 + 22 * Math.abs(forwardX));
    words.push(svg("text", { x, y }, "forward"));
  }
  const dots = corners.map(({ x, y }) => svg("circle", { cx: x, cy: y, r: 4.5 }));
  return [
    svg("g", { class: `sketch ${state.tool}-tool` }, svg("path", { class: "rim", d }), svg("path", { d }), dots, words),
  ];
}

export function bindSketch() {
  for (const tool of ["line", "region"]) byId(`tool-${tool}`).addEventListener("click", () => toggleTool(tool));
  byId("sketch-name").addEventListener("input", () => adjust({ name: inputById("sketch-name").value }));
  byId("sketch-undo").addEventListener("click", () => go({ points: getState().points.slice(0, -2) }));
  byId("sketch-reverse").addEventListener("click", () => go({ points: cornersOf(getState().points).reverse().flat() }));
  byId("sketch-copy").addEventListener("click", async () => {
    inputById("sketch-option").select();
    try {
      await navigator.clipboard.writeText(inputById("sketch-option").value);
      toast("The option is copied.");
    } catch {
      toast("The option is selected. This browser leaves the copying to you.");
    }
  });
}

/** @param {State} state */
export function showSketchControls(state) {
  const isLine = state.tool === "line";
  const option = optionOf(state);
  for (const tool of ["line", "region"]) byId(`tool-${tool}`).ariaPressed = String(state.tool === tool);
  byId("sketch").hidden = !isSketching(state);
  byId("sketch-help").textContent = isLine
    ? "Drag a line, or click its two ends. A crossing along the arrow counts as forward."
    : "Click the region's corners in turn, or drag a rectangle.";
  Object.assign(inputById("sketch-name"), { value: state.name, placeholder: isLine ? "optional" : FIRST_REGION_NAME });
  inputById("sketch-option").value = option;
  inputById("sketch-copy").disabled = inputById("sketch-reverse").disabled = !option;
  inputById("sketch-undo").disabled = !state.points.length;
  byId("sketch-reverse").hidden = !isLine;
}
