// The view of a diff.

import { diffFigures } from "./diff_figures.js";
import { CHANGE_KINDS, kindGroups } from "./kinds.js";

/**
 * @param {Panel} panel
 * @returns {View}
 */
export function diffView(panel) {
  const { counted: countedKinds = [], stops = [], measure, sides = ["", ""] } = panel.settings;
  const words = Object.keys(CHANGE_KINDS).filter((word) => word !== "reshaped" || measure);
  const changed = words.filter((word) => word !== "unchanged");
  const harmless = changed.filter((word) => !countedKinds.includes(word));
  const isUnequal = (/** @type {PageImage} */ image) => image.error !== undefined || image.mismatch !== undefined;
  const otherFirst = panel.images.some(isUnequal) ? "uncompared" : "all";
  const hasDiffered = kindsAt({ conf: panel.settings.start }).some((kind) => countedKinds.includes(panel.kinds[kind]));

  /** @param {{ conf: number | null }} thresholds */
  function kindsAt({ conf }) {
    const stop = 1 << stops.indexOf(conf);
    const kinds = new Int8Array(panel.columns.kinds);
    for (let item = 0; item < kinds.length; item++) {
      if (!(panel.columns.stops[item] & stop)) kinds[item] = -1;
    }
    return kinds;
  }

  /**
   * @param {string} id
   * @param {string} label
   * @param {number} verdict As in the column.
   * @returns {Group}
   */
  function judgedGroup(id, label, verdict) {
    const help = `Changes that made B ${verdict < 0 ? "worse" : "better"}, by the ground truth and at the verdict's threshold.`;
    return { id, label, help, kinds: changed, isRare: true, only: (item) => panel.columns.verdicts[item] === verdict };
  }

  /** @type {Group[]} */
  const groups = [
    {
      id: "changed",
      label: "Any difference",
      help: harmless.length ? `All but ${harmless.join(" and ")}, which count only with --strict.` : undefined,
      kinds: countedKinds,
    },
    ...kindGroups(CHANGE_KINDS, words),
    judgedGroup("regression", "Regressions", -1),
    judgedGroup("fix", "Fixes", 1),
    {
      id: "uncompared",
      label: "Unequal images",
      help: "Missing, failed or of another size on a side.",
      kinds: changed,
      isRare: true,
      holds: isUnequal,
    },
    { id: "all", label: "All images", kinds: changed, holds: () => true },
  ];

  return {
    kinds: CHANGE_KINDS,
    groups: () => groups,
    firstGroup: (state) => (hasDiffered || state.classes.length ? "changed" : otherFirst),
    orders: { most: "Most changes first", surest: "Highest score first", name: "Name", reverse: "Name, reversed" },
    noun: ["change", "changes"],
    sliderLabel: "Score above",
    sides: { names: [`A · ${sides[0]}`, `B · ${sides[1]}`], dashed: 0, first: "both" },
    figures: (scene) => diffFigures(scene, words),
    kindsAt,
  };
}
