// The large view: one image, its tools, and the list of its items.

import { keyOf, labelOf, marksOf, previewUrl } from "./data.js";
import { byId, fill, html, inputById, number, refill, scoreText, sentence } from "./dom.js";
import { toggleBoxes } from "./filters.js";
import { aboutImage, revealTile } from "./grid.js";
import { drawnItems, markText, spaceOf } from "./overlay.js";
import { holdsImage, rootOf } from "./saved_list.js";
import { bindSketch, showSketchControls } from "./sketch.js";
import { bindStage, highlight, layOutStage, showStage, zoomBy } from "./stage.js";
import { adjust, getState, go } from "./state.js";
import { Slider } from "./thresholds.js";

/** @type {Record<string, (number | null)[]>} */
const PANE_SIDES = { both: [0, 1], overlay: [null], first: [0], second: [1] };

const largeDialog = /** @type {HTMLDialogElement} */ (byId("large"));
const largeSlider = new Slider(byId("large-threshold"));
/** @type {{ scene: Scene, image: PageImage, key: string, items: Drawn[] } | undefined} */
let opened;
/** The open image's last place in the list, which the slider may take it out of. */
let openedPlace = 0;

/** @param {number} direction */
function neighbour(direction) {
  if (!opened) return undefined;
  const { shown } = opened.scene;
  const at = shown.indexOf(opened.image);
  return shown[at >= 0 ? at + direction : Math.min(openedPlace, shown.length) + Math.min(direction, 0)];
}

/**
 * Go to the next or the previous image. The zoom stays for one of the same size, as in a video.
 * @param {number} direction
 */
export function stepImage(direction, isRepeated = false) {
  const image = neighbour(direction);
  if (!image) return;
  const zoom = String(image.size) === String(opened?.image.size) ? getState().zoom : [];
  (isRepeated ? adjust : go)({ image: image.id, item: -1, zoom });
}

/** @param {number} direction */
export function stepItem(direction) {
  const places = opened?.items.map((item) => item.place) ?? [];
  const at = places.indexOf(getState().item);
  const next = at < 0 && direction < 0 ? -1 : at + direction;
  if (places.length) adjust({ item: places.at(next % places.length) });
}

export function closeLarge() {
  const image = opened?.image;
  go({ image: "", item: -1, zoom: [], original: 0, tool: "", points: [], name: "" });
  if (image) revealTile(image);
}

/**
 * @param {View} view
 * @param {State} state
 */
function sidesChoice(view, state) {
  if (!view.sides) return "overlay";
  return Object.hasOwn(PANE_SIDES, state.sides) ? state.sides : view.sides.first;
}

/** Show one side alone, and from then on the other. */
export function toggleSides() {
  go({ sides: getState().sides === "first" ? "second" : "first" });
}

export function bindLarge() {
  /** @type {Record<string, () => void>} */
  const actions = {
    close: closeLarge,
    previous: () => stepImage(-1),
    next: () => stepImage(1),
    "large-boxes": toggleBoxes,
    "zoom-in": () => zoomBy(1.5),
    "zoom-out": () => zoomBy(1 / 1.5),
    "zoom-fit": () => go({ zoom: [] }),
    original: () => go({ original: getState().original ? 0 : 1 }),
  };
  for (const [id, action] of Object.entries(actions)) byId(id).addEventListener("click", action);
  // A phone's own way back closes a dialog without a key.
  largeDialog.addEventListener("close", () => opened && !largeDialog.open && closeLarge());
  byId("items").addEventListener("mouseleave", () => highlight(getState().item));
  bindStage(stepImage);
  bindSketch();
}

/**
 * @param {Scene} scene
 * @param {State} state The scene's own may be older, where only the large view has changed.
 */
export async function showLarge(scene, state) {
  const image = scene.panel.byId.get(state.image);
  if (!image) {
    opened = undefined;
    largeDialog.close();
    return;
  }
  if (!largeDialog.open) largeDialog.showModal();
  const choice = sidesChoice(scene.view, state);
  const key = `${choice} ${state.original}`;
  showSketchControls(state);
  if (opened?.scene === scene && opened.image === image && opened.key === key) {
    layOutStage();
    byId("items").querySelector(".current")?.scrollIntoView({ block: "nearest" });
    return;
  }
  const current = { scene, image, key, items: /** @type {Drawn[]} */ ([]) };
  opened = current;
  showBars(scene, image, state, choice);
  const [marks, original] = await Promise.all([
    marksOf(scene.panel, image),
    state.original ? originalOf(scene.panel, image) : undefined,
  ]);
  if (opened !== current) return;
  current.items = drawnItems(scene, image, marks);
  showRemarks(scene, image, state.original ? original : null);
  showItems(scene, image, current.items, choice);
  showStage({ scene, image, items: current.items, space: spaceOf(image, marks), sides: PANE_SIDES[choice], original });
  const ahead = neighbour(1);
  if (ahead?.preview) html("img", { src: previewUrl(ahead, true) }); // loads it into the cache
}

/**
 * Return the address of an image's source, if the file is there and has its old size.
 * @param {Panel} panel
 * @param {PageImage} image
 */
async function originalOf(panel, image) {
  const root = image.hasSource ? await rootOf(panel, image) : null;
  const url = root ? root.url + keyOf(image) : undefined;
  return url && (await holdsImage(url, image.size)) ? url : undefined;
}

/**
 * @param {Scene} scene
 * @param {PageImage} image
 * @param {State} state
 * @param {string} choice
 */
function showBars(scene, image, state, choice) {
  const at = scene.shown.indexOf(image);
  if (at >= 0) openedPlace = at;
  fill(byId("name"), [html("bdi", { dir: "ltr" }, image.title)]);
  byId("name").title = image.title;
  const facts = [
    at < 0 ? "not among those shown" : `${number(at + 1)} of ${number(scene.shown.length)}`,
    image.size?.join(" × "),
    image.time !== undefined && `at ${image.time.toFixed(2)} s`,
  ];
  byId("place").textContent = facts.filter(Boolean).join(" · ");
  inputById("previous").disabled = !neighbour(-1);
  inputById("next").disabled = !neighbour(1);
  Object.assign(byId("original"), { hidden: !image.hasSource, ariaPressed: String(Boolean(state.original)) });
  for (const tool of ["line", "region"]) inputById(`tool-${tool}`).disabled = !image.size;
  largeSlider.show(scene);
  const [first, second] = scene.panel.view === "diff" ? ["A", "B"] : ["Model", "Labels"];
  const buttons = Object.entries({ both: "Side by side", overlay: "Overlay", first, second }).map(([sides, label]) =>
    html("button", { "data-id": sides, "aria-pressed": sides === choice, onclick: () => go({ sides }) }, label),
  );
  byId("sides").hidden = !scene.view.sides;
  refill(byId("sides"), buttons);
}

/**
 * @param {Scene} scene
 * @param {PageImage} image
 * @param {string | undefined | null} original null if it was not asked for.
 */
function showRemarks({ view, state }, image, original) {
  const doubt = view.doubtOf?.(image, state) ?? image.doubt;
  const remarks = [
    image.preview && image.problem && `this is the image that was run, but of its file: ${image.problem}`,
    !image.problem && doubt,
    image.mismatch && `it ${image.mismatch}`,
    image.lacksShapes && "to keep this file small, some masks, keypoints or rotated boxes are left out",
    original && "this is the source file as it is now, which may have been replaced since this page was made",
    original === undefined &&
      image.hasSource &&
      "the source file is gone or has another size, so this is the page's copy",
  ];
  fill(
    byId("remarks"),
    remarks.map((text) => text && html("p", { class: "note" }, sentence(text))),
  );
}

/**
 * Describe a mark in full.
 * @param {Scene} scene
 * @param {Mark} mark
 * @param {string | undefined} remark
 */
function markLine({ panel, view }, mark, remark) {
  const also = (mark.also ?? []).map(([id, score]) => `${labelOf(panel, id)} ${scoreText(score)}`);
  const near = mark.object === undefined ? "" : ` with ${labelOf(panel, mark.object)}`;
  const facts = [
    also.length > 0 && `also ${also.join(", ")}`,
    mark.below && "under the threshold",
    mark.judged,
    remark,
    mark.fromBelow && "a weak box, kept as part of its track",
    mark.detectedAs !== undefined && `detected as ${labelOf(panel, mark.detectedAs)}`,
    mark.iou !== undefined && `IoU ${mark.iou}${near}`,
    mark.similarity !== undefined && `${panel.settings.measure} ${mark.similarity}`,
  ].filter(Boolean);
  const sideNames = panel.view === "diff" ? ["A", "B"] : ["model", "label"];
  const side = view.sides && panel.view !== "eval" && html("span", { class: "side" }, sideNames[mark.side]);
  const [left, top, right, bottom] = mark.box.map(Math.round);
  const title = `left ${left}, top ${top}, right ${right}, bottom ${bottom}`;
  return html(
    "span",
    { class: "line", title },
    side,
    markText(panel, mark),
    facts.length > 0 && html("small", {}, facts.join(" · ")),
  );
}

/**
 * @param {Scene} scene
 * @param {PageImage} image
 * @param {Drawn[]} items
 * @param {string} choice
 */
function showItems(scene, image, items, choice) {
  const listed = items.filter((item) => item.word !== "found" || choice !== "overlay");
  const rows = listed.map(({ place, word, score, colour, isQuiet, marks }) => {
    const kind = scene.view.kinds[word];
    const suspicion = scene.panel.view === "suspects" && !kind.isQuiet ? ` ${scoreText(score)}` : "";
    const remark = word === "missed" ? scene.view.whyMissed?.(image, place) : undefined;
    const attributes = {
      "data-place": place,
      "data-id": place,
      class: isQuiet ? "quiet" : null,
      onclick: () => go({ item: getState().item === place ? -1 : place }),
      onmouseenter: () => highlight(place),
    };
    const parts = [
      html("span", { class: "dot", "--colour": colour }),
      html(
        "span",
        { class: "lines" },
        marks.map((mark) => markLine(scene, mark, remark)),
      ),
      kind && html("span", { class: "kind", title: kind.help }, kind.label + suspicion),
    ];
    return html("li", {}, html("button", attributes, parts));
  });
  const about = html("li", { class: "about" }, aboutImage(scene, image));
  refill(byId("items"), [about, ...rows, ...legendOf(scene.view, listed, choice)]);
}

/**
 * Explain the kinds that occur, and the dashes.
 * @param {View} view
 * @param {Drawn[]} items
 * @param {string} choice
 */
function legendOf({ kinds, sides }, items, choice) {
  const present = Object.keys(kinds).filter((word) => items.some((item) => item.word === word));
  const lines = present.map((word) =>
    html("li", { class: "help" }, html("b", {}, `${kinds[word].label}. `), kinds[word].help),
  );
  if (!sides || choice !== "overlay") return lines;
  const dashes = sides.dashed ? "Dashed boxes are the ground truth's." : "Where both sides are drawn, A is dashed.";
  return [...lines, html("li", { class: "help" }, dashes)];
}
