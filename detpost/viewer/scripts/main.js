// Start the page, and draw it anew for each state.

import { DATA, loadPanel } from "./data.js";
import { diffView } from "./diff_view.js";
import { byId, counted, inputById, refill } from "./dom.js";
import { evalView, suspectsView } from "./eval_view.js";
import { bindFilters, showClasses, showFilters, toggleBoxes } from "./filters.js";
import { gridPosition, imageInSight, placeTiles, scrollGridTo, showGrid } from "./grid.js";
import { restoreSections, showReport, showTabs } from "./header.js";
import { bindLarge, closeLarge, showLarge, stepImage, stepItem, toggleSides } from "./large.js";
import { runView } from "./run_view.js";
import { listedImages, saveList } from "./saved_list.js";
import { sceneOf } from "./selection.js";
import { toggleTool } from "./sketch.js";
import { zoomBy } from "./stage.js";
import { getState, go, remember, watchState } from "./state.js";

const VIEWS = { run: runView, diff: diffView, eval: evalView, suspects: suspectsView };
/** @type {(keyof State)[]} The parts of the state that a scene depends on. */
const SCENE_KEYS = ["panel", "tab", "conf", "own", "classes", "show", "cell", "search", "order", "sort"];
/** @type {Record<string, Point>} In pixels. */
const PANS = { ArrowLeft: [-80, 0], ArrowRight: [80, 0], ArrowUp: [0, -80], ArrowDown: [0, 80] };

/** @type {Map<number, { panel: Panel, view: View }>} */
const openPanels = new Map();
/** @type {Scene} */
let currentScene;
let shownClassList = "";

/**
 * @param {State} state
 * @param {boolean} isRestored Whether the state comes from the address.
 */
async function render(state, isRestored) {
  if (isRestored) restoreSections(state);
  byId("more-filters").ariaExpanded = String(byId("filters").classList.toggle("open", Boolean(state.filters)));
  const index = DATA.panels[state.panel] ? state.panel : 0;
  const loaded = openPanels.get(index);
  if (!loaded) {
    const panel = await loadPanel(DATA.panels[index]);
    openPanels.set(index, { panel, view: VIEWS[panel.view](panel) });
    return render(getState(), isRestored);
  }
  const classList = JSON.stringify([state.classSearch, state.allClasses]);
  const hasChanged = SCENE_KEYS.some((key) => String(state[key]) !== String(currentScene?.state[key]));
  if (hasChanged) {
    currentScene = sceneOf(loaded.panel, loaded.view, state);
    showWorkspace(currentScene, index);
  }
  if (hasChanged || classList !== shownClassList) showClasses(currentScene, state);
  shownClassList = classList;
  if (isRestored || (hasChanged && !state.at)) scrollToPlace(state.at);
  document.documentElement.classList.toggle("bare", Boolean(state.bare));
  for (const id of ["boxes", "large-boxes"]) byId(id).ariaPressed = String(!state.bare);
  await showLarge(currentScene, state);
}

/**
 * @param {Scene} scene
 * @param {number} index Of its panel.
 */
function showWorkspace(scene, index) {
  const figures = scene.state.tab === "figures" ? scene.view.figures?.(scene) : undefined;
  byId("workspace").hidden = false;
  byId("images").hidden = Boolean(figures);
  byId("figures").hidden = !figures;
  showTabs(scene, index);
  showFilters(scene);
  refill(byId("figures"), figures ?? []);
  if (figures) return;
  showGrid(scene);
  const paths = listedImages(scene).length;
  Object.assign(inputById("save"), { textContent: `Save ${counted(paths, "path")}`, disabled: !paths });
}

/** @param {number} at A place in the grid, or pixels down the figures. */
function scrollToPlace(at) {
  const workspaceTop = byId("workspace").offsetTop;
  if (at && byId("images").hidden) scrollTo(0, workspaceTop + at);
  else if (at) scrollGridTo(at);
  else if (scrollY > byId("results").offsetTop) scrollTo(0, workspaceTop);
}

function onScroll() {
  const showsGrid = !byId("images").hidden;
  if (showsGrid) placeTiles(false);
  remember({ at: showsGrid ? gridPosition() : Math.max(0, Math.round(scrollY - byId("workspace").offsetTop)) });
}

/**
 * Return what a key does, if anything.
 * @param {KeyboardEvent} event
 * @returns {(() => void) | undefined}
 */
function actionOf({ key, shiftKey, repeat }) {
  const { image, tool, item } = getState();
  const name = key.length === 1 ? key.toLowerCase() : key;
  if (name === "b") return toggleBoxes;
  if (!image) {
    const inSight = key === "ArrowRight" && !byId("images").hidden && imageInSight();
    return inSight ? () => go({ image: inSight.id }) : undefined;
  }
  if (shiftKey && key in PANS) return () => zoomBy(1, PANS[key]);
  /** @type {Record<string, () => void>} */
  const actions = {
    Escape: tool || item >= 0 ? () => go({ tool: "", points: [], item: -1 }) : closeLarge,
    ArrowLeft: () => stepImage(-1, repeat),
    ArrowRight: () => stepImage(1, repeat),
    ArrowUp: () => stepItem(-1),
    ArrowDown: () => stepItem(1),
    "+": () => zoomBy(1.5),
    "=": () => zoomBy(1.5),
    "-": () => zoomBy(1 / 1.5),
    0: () => go({ zoom: [] }),
    s: toggleSides,
    l: () => toggleTool("line"),
    r: () => toggleTool("region"),
  };
  return actions[name];
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const { target, key } = event;
  // A menu or a slider keeps only the keys that move it.
  const isTyping = target instanceof HTMLInputElement && target.type !== "range" && key !== "Escape";
  const isMoving =
    (target instanceof HTMLInputElement || target instanceof HTMLSelectElement) && key.startsWith("Arrow");
  const action = actionOf(event);
  if (!action || isTyping || isMoving || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
}

let gridWidth = 0;

/** Lay the grid out for a new width, with the same images at the top. */
function onResize() {
  const { at } = getState();
  const width = byId("grid").clientWidth;
  if (width && gridWidth && width !== gridWidth) {
    showGrid(currentScene);
    if (at) scrollGridTo(at);
  }
  gridWidth = width;
}

showReport();
bindFilters();
bindLarge();
byId("save").addEventListener("click", () => saveList(currentScene));
addEventListener("keydown", onKey);
addEventListener("scroll", onScroll, { passive: true });
addEventListener("resize", () => placeTiles(false));
new ResizeObserver(onResize).observe(byId("toolbar"));
watchState(render);
