// Boxes, shapes and captions over an image.

import { labelOf } from "./data.js";
import { clamp, scoreText, svg } from "./dom.js";

const CAPTION = { font: "600 12px system-ui, sans-serif", height: 18, padding: 4 };
const LIMB_COLOURS = ["#ffe14d", "#ffffff", "#5ee6ff", "#ff8a5c", "#7dff8a", "#ff8ad8"];
/** Among this many items, a box must be this large on the screen to have a caption. */
const CROWD = { items: 30, pixels: 70 };
const textMeasurer = /** @type {CanvasRenderingContext2D} */ (document.createElement("canvas").getContext("2d"));
textMeasurer.font = CAPTION.font;

/**
 * Return an image's items that the thresholds and the chosen classes let through, those in focus first.
 * @param {Scene} scene
 * @param {PageImage} image
 * @param {Mark[][]} marksByItem
 * @returns {Drawn[]}
 */
export function drawnItems({ panel, view, kinds, isChosen, isInFocus }, image, marksByItem) {
  const drawn = marksByItem.flatMap((marks, place) => {
    const item = image.first + place;
    if (kinds[item] < 0 || !isChosen(item)) return [];
    const word = panel.kinds[kinds[item]];
    const colour =
      view.kinds[word]?.colour ?? marks[0].colour ?? panel.classes.get(marks[0].classId)?.colour ?? "#ffffff";
    return { place, word, score: panel.columns.scores[item], colour, isQuiet: !isInFocus(item), marks };
  });
  return drawn.sort((a, b) => Number(a.isQuiet) - Number(b.isQuiet) || b.score - a.score);
}

/**
 * Return an item's marks on one side, or on both laid over each other, where agreement is drawn once.
 * @param {Drawn} item
 * @param {number | null} side
 */
export function marksOn(item, side) {
  if (side !== null) return item.marks.filter((mark) => mark.side === side);
  if (item.word === "found") return [];
  if (item.word === "unchanged" || item.word === "rescored") return item.marks.slice(-1);
  return item.marks.filter((mark) => !mark.below);
}

/**
 * Return the size that an image's boxes are measured in. If nothing states it, the boxes must fit.
 * @param {PageImage} image
 * @param {Mark[][]} marksByItem
 * @returns {Point}
 */
export function spaceOf(image, marksByItem) {
  const reach = (/** @type {number} */ edge) =>
    marksByItem.flat().reduce((most, mark) => Math.max(most, mark.box[edge] * 1.05), 1);
  return image.space ?? image.size ?? (marksByItem.length ? [reach(2), reach(3)] : [4, 3]);
}

/**
 * Return black or white, whichever stands out against a colour. A line with such a rim shows on any scene.
 * @param {string} colour As #rrggbb.
 */
function contrastOf(colour) {
  const [red, green, blue] = [1, 3, 5].map((at) => Number.parseInt(colour.slice(at, at + 2), 16));
  return 0.299 * red + 0.587 * green + 0.114 * blue < 115 ? "#fff" : "#000";
}

/** @param {Mark} mark */
function outlineOf({ box: [left, top, right, bottom], shapes }) {
  return shapes?.rotated ?? `M${left} ${top}H${right}V${bottom}H${left}Z`;
}

/**
 * Return the classes of a mark's lines.
 * @param {View} view
 * @param {Drawn} item
 * @param {Mark} mark
 * @param {number | null} side
 */
function lookOf(view, item, mark, side) {
  const hasPartner = view.sides?.dashed === 1 || marksOn(item, side).length > 1;
  const isDashed = side === null && mark.side === view.sides?.dashed && hasPartner;
  const looks = ["mark", item.isQuiet && "quiet", isDashed && "dashed", (mark.below || mark.interpolated) && "dotted"];
  return looks.filter(Boolean).join(" ");
}

/**
 * Draw marks of one look and colour as a few paths, which keeps a grid of crowded images quick.
 * @param {Mark[]} marks
 * @param {string} look
 * @param {string} colour
 */
function markGroup(marks, look, colour) {
  const outline = marks.map(outlineOf).join("");
  const masks = marks.flatMap(({ shapes }) => (shapes?.mask ? svg("path", { class: "mask", d: shapes.mask }) : []));
  /**
   * @param {string} d
   * @param {string} part
   */
  const rimmed = (d, part) => (d ? [svg("path", { class: `${part} rim`, d }), svg("path", { class: part, d })] : []);
  const attributes = { class: look, "--colour": colour, "--contrast": contrastOf(colour) };
  // Each group of keypoints has its colour, which shows where left and right are swapped.
  const pointGroups = marks.reduce((most, mark) => Math.max(most, mark.shapes?.points?.length ?? 0), 0);
  const skeleton = Array.from({ length: pointGroups }, (_, at) => {
    const groups = marks.flatMap((mark) => mark.shapes?.points?.[at] ?? []);
    const [limbs, dots] = [groups.map((group) => group.limbs).join(""), groups.map((group) => group.dots).join("")];
    const colours = pointGroups > 1 ? { "--colour": LIMB_COLOURS[at % LIMB_COLOURS.length], "--contrast": "#000" } : {};
    return svg("g", colours, rimmed(limbs, "limbs"), rimmed(dots, "dots"));
  });
  return svg("g", attributes, masks, rimmed(outline, "outline"), skeleton);
}

/** @param {Settings} settings */
export function regionOutlines({ regions = [] }) {
  return regions.flatMap((corners) =>
    ["region rim", "region"].map((look) => svg("polygon", { class: look, points: corners.join(" ") })),
  );
}

/**
 * Return the overlay of a thumbnail.
 * @param {Scene} scene
 * @param {Drawn[]} items
 * @param {Point} space
 */
export function tileOverlay(scene, items, space) {
  /** @type {Map<string, { marks: Mark[], look: string, colour: string }>} */
  const groups = new Map();
  for (const item of items) {
    for (const mark of marksOn(item, null)) {
      const look = lookOf(scene.view, item, mark, null);
      const group = groups.get(look + item.colour) ?? { marks: [], look, colour: item.colour };
      groups.set(look + item.colour, group);
      group.marks.push(mark);
    }
  }
  const drawn = [...groups.values()].reverse().map(({ marks, look, colour }) => markGroup(marks, look, colour));
  const attributes = { class: "overlay", viewBox: `0 0 ${space.join(" ")}`, preserveAspectRatio: "none" };
  return svg("svg", attributes, regionOutlines(scene.panel.settings), drawn);
}

/**
 * Return a group for each mark of the large view, with its item's place.
 * @param {View} view
 * @param {Drawn[]} items
 * @param {number | null} side
 */
export function largeMarks(view, items, side) {
  return items.toReversed().flatMap((item) =>
    marksOn(item, side).map((mark) => {
      const group = markGroup([mark], lookOf(view, item, mark, side), item.colour);
      group.dataset.place = String(item.place);
      return group;
    }),
  );
}

/**
 * @param {Panel} panel
 * @param {Mark} mark
 */
export function markText(panel, mark) {
  const score = mark.score !== null && !mark.interpolated && scoreText(mark.score);
  const track = mark.track !== undefined && `#${mark.track}`;
  return [labelOf(panel, mark.classId), track, score, mark.interpolated && "interpolated"].filter(Boolean).join(" ");
}

/**
 * Return the captions of the marks in sight, in the pixels of the screen. One that would cover another, or that is
 * only context, shows while its item is pointed at.
 * @param {Scene} scene
 * @param {Drawn[]} items
 * @param {number | null} side
 * @param {DOMMatrix} toScreen
 * @param {Point} room
 */
export function captionsOf({ panel, view }, items, side, toScreen, room) {
  /** @type {{ x: number, y: number, width: number }[]} */
  const taken = [];
  const captions = [];
  const isCrowd = items.filter((item) => !item.isQuiet).length > CROWD.items;
  for (const item of items) {
    for (const mark of marksOn(item, side)) {
      const start = toScreen.transformPoint({ x: mark.box[0], y: mark.box[1] });
      const end = toScreen.transformPoint({ x: mark.box[2], y: mark.box[3] });
      if (end.x < 0 || end.y < 0 || start.x > room[0] || start.y > room[1]) continue;
      const kind = view.kinds[item.word];
      let text = markText(panel, mark);
      if (kind && !kind.isQuiet && mark === marksOn(item, side)[0]) text += ` · ${kind.label.toLowerCase()}`;
      const width = Math.ceil(textMeasurer.measureText(text).width) + 2 * CAPTION.padding;
      const left = mark.shapes?.rotated ? (start.x + end.x - width) / 2 : start.x - 1;
      const x = clamp(left, 0, Math.max(0, room[0] - width));
      const heights = [start.y - CAPTION.height, end.y].map((y) => clamp(y, 0, room[1] - CAPTION.height));
      const free = heights.find((y) =>
        taken.every(
          (other) => Math.abs(other.y - y) >= CAPTION.height || other.x >= x + width || x >= other.x + other.width,
        ),
      );
      const isLostInCrowd = isCrowd && Math.max(end.x - start.x, end.y - start.y) < CROWD.pixels;
      const isShown = free !== undefined && !item.isQuiet && !mark.below && !isLostInCrowd;
      if (isShown) taken.push({ x, y: free, width });
      const attributes = {
        class: isShown ? "caption" : "caption folded",
        transform: `translate(${Math.round(x)} ${Math.round(free ?? heights[0])})`,
        "data-place": item.place,
        "--colour": item.colour,
        "--contrast": contrastOf(item.colour),
      };
      const plate = svg("rect", { width, height: CAPTION.height, rx: 3 });
      captions.push(svg("g", attributes, plate, svg("text", { x: CAPTION.padding, y: 13 }, text)));
    }
  }
  return captions;
}
