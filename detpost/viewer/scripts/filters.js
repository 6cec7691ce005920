// The filters beside the grid and the toolbar above it.

import { DATA, isLeftOut, labelOf } from "./data.js";
import { byId, counted, fill, html, inputById, number, refill } from "./dom.js";
import { orderOf } from "./selection.js";
import { adjust, getState, go, showImages, startOver } from "./state.js";
import { Slider } from "./thresholds.js";

const MOST_CLASSES = 150;
const FOLDED_CLASSES = 6;

const sideSlider = new Slider(byId("threshold"));
/** @type {WeakMap<Panel, number[]>} */
const classOrders = new WeakMap();

export function toggleBoxes() {
  go({ bare: getState().bare ? 0 : 1 });
}

export function bindFilters() {
  byId("search").addEventListener("input", () => adjust({ search: inputById("search").value, at: 0 }));
  byId("order").addEventListener("change", () => go({ order: inputById("order").value, at: 0 }));
  byId("class-search").addEventListener("input", () => adjust({ classSearch: inputById("class-search").value }));
  byId("boxes").addEventListener("click", toggleBoxes);
  byId("reset").addEventListener("click", () => startOver({ panel: getState().panel }));
  byId("more-filters").addEventListener("click", () => go({ filters: getState().filters ? 0 : 1 }));
}

/** @param {Scene} scene */
export function showFilters(scene) {
  const { panel, view, state } = scene;
  sideSlider.show(scene);
  fill(byId("readout"), view.readout?.(scene) ?? []);
  showGroups(scene);
  const chosen = state.classes.map((id) => labelOf(panel, id)).join(", ");
  byId("more-filters").textContent = [scene.group.label, chosen || "all classes"].join(" · ");
  if (inputById("search").value !== state.search) inputById("search").value = state.search;
  fill(
    byId("order"),
    Object.entries(view.orders).map(([value, label]) => html("option", { value }, label)),
  );
  inputById("order").value = orderOf(view, state);
  showSummary(scene);
  showLeftOut(scene);
}

/** @param {Scene} scene */
function showGroups({ groups, groupCounts, group: current, state }) {
  const buttons = groups.map((group, at) => {
    const count = groupCounts[at];
    if (group.isRare && !count && group !== current) return null;
    const onclick = () => showImages({ show: group.id, classes: state.classes });
    return html(
      "button",
      { "data-id": group.id, class: count ? "choice" : "choice none", "aria-pressed": group === current, onclick },
      group.colour && html("span", { class: "dot", "--colour": group.colour }),
      html("span", { class: "label" }, group.label),
      html("span", { class: "count" }, number(count)),
      group.help && html("small", {}, group.help),
    );
  });
  refill(byId("groups"), buttons);
}

/**
 * The commonest classes come first, and keep their places while the filters change.
 * @param {Scene} scene
 */
function orderedClasses({ panel, classCounts }) {
  const known = classOrders.get(panel);
  if (known) return known;
  const byLabel = new Intl.Collator("en", { numeric: true });
  const ids = [...new Set(panel.columns.classes.concat(panel.columns.classesB ?? []))].filter((id) =>
    panel.classes.has(id),
  );
  ids.sort(
    (a, b) =>
      (classCounts.get(b) ?? 0) - (classCounts.get(a) ?? 0) || byLabel.compare(labelOf(panel, a), labelOf(panel, b)),
  );
  classOrders.set(panel, ids);
  return ids;
}

/**
 * @param {Scene} scene
 * @param {State} latest The scene's own state is as old as the last change of a filter.
 */
export function showClasses(scene, { classSearch, allClasses }) {
  const { panel, state, classCounts, thresholds } = scene;
  const all = orderedClasses(scene);
  if (inputById("class-search").value !== classSearch) inputById("class-search").value = classSearch;
  const sought = classSearch.trim().toLowerCase();
  const matching = all.filter((id) => labelOf(panel, id).toLowerCase().includes(sought) || state.classes.includes(id));
  const canFold = all.length > 2 * FOLDED_CLASSES;
  const isFolded = canFold && !allClasses && !sought;
  const listed = matching.filter(
    (id, at) => at < (isFolded ? FOLDED_CLASSES : MOST_CLASSES) || state.classes.includes(id),
  );
  const buttons = listed.map((id) => {
    const isChosen = state.classes.includes(id);
    const classes = isChosen ? state.classes.filter((other) => other !== id) : [...state.classes, id];
    const show = state.show === "all" ? "" : state.show;
    const onclick = () => go({ classes, show, cell: [], at: state.tab ? getState().at : 0 });
    const count = classCounts.get(id) ?? 0;
    return html(
      "button",
      { "data-id": id, class: count ? "chip" : "chip none", "aria-pressed": isChosen, onclick },
      panel.view === "run" && html("span", { class: "dot", "--colour": panel.classes.get(id)?.colour }),
      html("span", { class: "label" }, labelOf(panel, id)),
      thresholds.byClass.has(id) && html("span", { class: "own" }, `> ${thresholds.byClass.get(id)}`),
      html("span", { class: "count" }, number(count)),
    );
  });
  const rest = isFolded ? 0 : matching.length - listed.length;
  const fold = () => go({ allClasses: allClasses ? 0 : 1 });
  refill(byId("classes"), [
    ...buttons,
    rest > 0 && html("small", {}, `and ${number(rest)} more; find them by name`),
    canFold &&
      !sought &&
      html(
        "button",
        { class: "link", "data-id": "fold", onclick: fold },
        isFolded ? `All ${number(all.length)}` : "Fewer",
      ),
  ]);
  byId("class-search").hidden = !canFold;
  byId("classes-title").hidden = !all.length;
}

/**
 * Say what is shown. Each narrowing filter is a chip that removes it.
 * @param {Scene} scene
 */
function showSummary({ shown, panel, view, state, group }) {
  const items = shown.reduce((sum, image) => sum + image.count, 0);
  const isOfRightOnes = group.kinds.every((word) => view.kinds[word]?.isQuiet);
  const [singular, plural] = isOfRightOnes ? ["box", "boxes"] : view.noun;
  /**
   * @param {string} label
   * @param {Partial<State>} without
   */
  const removable = (label, without) =>
    html(
      "button",
      { class: "chip", title: "Remove this filter", onclick: () => go({ ...without, at: 0 }) },
      html("span", { class: "label" }, label),
      "✕",
    );
  fill(byId("summary"), [
    html("b", {}, counted(shown.length, "image")),
    items > 0 && html("span", { class: "faint" }, `with ${counted(items, singular, plural)}`),
    group.id !== view.firstGroup(state) && removable(group.label, { show: "", cell: [] }),
    ...state.classes.map((id) =>
      removable(labelOf(panel, id), { classes: state.classes.filter((other) => other !== id) }),
    ),
  ]);
  const isFiltered = Boolean(
    state.search || state.show || state.classes.length || state.cell.length || !Number.isNaN(state.conf),
  );
  byId("nothing").hidden = shown.length > 0;
  byId("nothing-text").textContent = isFiltered ? "No image matches these filters." : `There are no ${view.noun[1]}.`;
  byId("reset").hidden = !isFiltered;
}

/** @param {Scene} scene */
function showLeftOut({ shown }) {
  const leftOut = shown.filter(isLeftOut).length;
  const lost = shown.filter((image) => image.problem && !image.preview).length;
  const notes = [];
  if (leftOut) {
    notes.push(
      `To keep this file small, ${number(leftOut)} of these ${counted(shown.length, "image")} ${leftOut > 1 ? "are" : "is"} not embedded.`,
      `All results are listed; detpost ${DATA.report.command} --gallery FOLDER writes every image.`,
    );
  }
  if (lost) notes.push(`${counted(lost, "image")} could not be shown; --images names their folder.`);
  byId("left-out").textContent = notes.join(" ");
}
