// Which scores pass, and the slider that decides it.

import { labelOf } from "./data.js";
import { clamp, html } from "./dom.js";
import { adjust } from "./state.js";

/**
 * @param {Settings} settings
 * @param {State} state
 * @returns {Thresholds}
 */
export function thresholdsOf(settings, state) {
  const byClass = new Map(settings.byClass);
  if (settings.stops) return { conf: settings.stops.includes(state.conf) ? state.conf : settings.start, byClass };
  const lowest = settings.lowest ?? 0;
  for (let at = 0; at + 1 < state.own.length; at += 2) {
    if (byClass.has(state.own[at])) byClass.set(state.own[at], clamp(state.own[at + 1], lowest, 1));
  }
  return { conf: Number.isNaN(state.conf) ? settings.start : clamp(state.conf, lowest, 1), byClass };
}

/**
 * Return the test of an item's score. It is the rule of `Thresholds.above_by_class` in core/record.py: rounding may
 * have put a stored score onto the run's threshold or floor.
 * @param {Panel} panel
 * @param {Thresholds} thresholds
 * @returns {(item: number) => boolean}
 */
export function scoreTest({ settings, columns }, thresholds) {
  const recordedByClass = new Map(settings.recordedByClass);
  const { recorded = null, floor = null } = settings;
  const hasOwn = thresholds.byClass.size + recordedByClass.size > 0;
  return (item) => {
    const score = columns.scores[item];
    let conf = thresholds.conf;
    let runs = recorded;
    let isListed = columns.listed[item] === 1;
    if (hasOwn) {
      conf = thresholds.byClass.get(columns.classes[item]) ?? conf;
      runs = recordedByClass.get(columns.classes[item]) ?? runs;
      isListed ||= recordedByClass.size > 0 && runs !== null && score > runs;
    }
    if (conf === null || conf === runs) return isListed;
    if (floor !== null && conf <= floor) return true;
    return score > conf || (isListed && runs !== null && conf < runs);
  };
}

/**
 * Return the class whose own threshold the slider moves: one that has such, while it alone is chosen.
 * @param {Scene} scene
 */
function slidClass({ state, thresholds, panel }) {
  const isOwn = state.classes.length === 1 && thresholds.byClass.has(state.classes[0]);
  return isOwn && !panel.settings.stops ? state.classes[0] : undefined;
}

/**
 * Return the threshold that the slider stands at.
 * @param {Scene} scene
 */
export function slidThreshold(scene) {
  const own = slidClass(scene);
  return own === undefined ? scene.thresholds.conf : (scene.thresholds.byClass.get(own) ?? null);
}

/**
 * Return the change of state that moves the slider.
 * @param {Scene} scene
 * @param {number} value NaN goes back to the first threshold.
 * @returns {Partial<State>}
 */
export function slidTo(scene, value) {
  const { panel, thresholds } = scene;
  const conf = clamp(value, panel.settings.lowest ?? 0, 1);
  const own = slidClass(scene);
  if (own === undefined) return { conf };
  const first = new Map(panel.settings.byClass);
  const moved = [...new Map(thresholds.byClass).set(own, conf)];
  return { own: moved.filter(([id, to]) => !Number.isNaN(to) && to !== first.get(id)).flat() };
}

/** A slider with a field for its value. A diff's slider has stops, and its field cannot be typed in. */
export class Slider {
  /** @type {Scene | undefined} */
  #scene;
  #label = html("span");
  #field = html("input", { type: "number", step: "any", max: 1, "aria-label": "Threshold" });
  #range = html("input", { type: "range", "aria-label": "Threshold" });
  #note = html("small");

  /** @param {HTMLElement} parent */
  constructor(parent) {
    this.parent = parent;
    parent.classList.add("slider");
    parent.append(html("label", {}, this.#label, this.#field), this.#range, this.#note);
    this.#range.addEventListener("input", () => this.#slide(this.#range.valueAsNumber));
    this.#range.addEventListener("pointerup", () => this.#range.blur()); // the arrow keys go back to the images
    this.#field.addEventListener("change", () => this.#set(this.#field.valueAsNumber));
  }

  /** @param {Scene} scene */
  show(scene) {
    this.#scene = scene;
    const { settings } = scene.panel;
    const { stops, lowest = 0 } = settings;
    const own = slidClass(scene);
    const conf = slidThreshold(scene);
    this.parent.hidden = !settings.hasScores;
    this.#label.textContent = own === undefined ? scene.view.sliderLabel : `${labelOf(scene.panel, own)} above`;
    Object.assign(this.#field, { value: conf ?? "", placeholder: "any", min: lowest, disabled: Boolean(stops) });
    if (stops) Object.assign(this.#range, { min: 0, max: stops.length - 1, value: stops.indexOf(conf) });
    else Object.assign(this.#range, { min: Math.floor(lowest * 100), max: 100, value: Math.round((conf ?? 0) * 100) });
    this.#range.ariaValueText = String(conf ?? "any score");
    this.#note.textContent = this.#noteOf(scene, own);
  }

  /**
   * @param {Scene} scene
   * @param {number | undefined} own
   */
  #noteOf({ panel, thresholds }, own) {
    const { start, stops } = panel.settings;
    const notes = [];
    if (stops && thresholds.conf !== start) notes.push(`The verdict is for ${start ?? "all listed boxes"}.`);
    if (own === undefined && thresholds.byClass.size) {
      const named = [...thresholds.byClass].slice(0, 4).map(([id, conf]) => `${labelOf(panel, id)} ${conf}`);
      const more = thresholds.byClass.size > named.length ? ", and others as the list of classes shows" : "";
      notes.push(`These keep their own: ${named.join(", ")}${more}.`);
    }
    return notes.join(" ");
  }

  /** @param {number} position */
  #slide(position) {
    const stops = this.#scene?.panel.settings.stops;
    if (stops) adjust({ conf: stops[position] ?? Number.NaN });
    else this.#set(position / 100);
  }

  /** @param {number} value */
  #set(value) {
    if (!this.#scene) return;
    adjust(slidTo(this.#scene, value));
    this.show(this.#scene); // a value out of range may have changed nothing, and must not stay in the field
  }
}
