// The view of a run.

import { scoreTest, thresholdsOf } from "./thresholds.js";

/**
 * @param {Panel} panel
 * @returns {View}
 */
export function runView(panel) {
  /** @type {NonNullable<View["doubtOf"]>} */
  function doubtOf(image, state) {
    const doubt = image.problem ?? image.doubt;
    if (doubt || image.cutOffAt === undefined) return doubt;
    const { conf, byClass } = thresholdsOf(panel.settings, state);
    const applied = state.classes.length
      ? state.classes.map((id) => byClass.get(id) ?? conf)
      : [conf, ...byClass.values()];
    const reachesCut = applied.some((threshold) => (threshold ?? 0) <= (image.cutOffAt ?? 0));
    return reachesCut ? "boxes were cut off by --max-det or by the model's own limit" : undefined;
  }

  /** @param {State} state */
  function groups(state) {
    const isNarrowed = state.classes.length > 0 || panel.settings.someClasses;
    const isInRegion = Boolean(panel.settings.regions?.length);
    let without = isInRegion ? "None in the region" : "Empty";
    if (isNarrowed) without = "Without these classes";
    /** @type {Omit<Group, "kinds">[]} */
    const choices = [
      { id: "all", label: "All images", holds: () => true },
      { id: "found", label: isNarrowed ? "With these classes" : "With boxes", holds: (_, count) => count > 0 },
      {
        id: "empty",
        label: without,
        holds: (image, count) => !count && image.error === undefined && !doubtOf(image, state),
      },
      {
        id: "unsure",
        label: "Not sure",
        help: "No box, but the file has changed, is missing or was not all seen.",
        isRare: true,
        holds: (image, count) => !count && image.error === undefined && Boolean(doubtOf(image, state)),
      },
      { id: "failed", label: "Failed", isRare: true, holds: (image) => image.error !== undefined },
    ];
    return choices.map((choice) => ({ ...choice, kinds: ["box"] }));
  }

  return {
    kinds: {},
    groups,
    firstGroup: (state) => (state.classes.length ? "found" : "all"),
    orders: {
      name: "Name",
      reverse: "Name, reversed",
      surest: "Highest score first",
      doubtful: "Lowest score first",
      most: "Most boxes first",
      fewest: "Fewest boxes first",
    },
    noun: ["box", "boxes"],
    sliderLabel: "Score above",
    doubtOf,
    kindsAt(thresholds) {
      const passes = scoreTest(panel, thresholds);
      const kinds = new Int8Array(panel.columns.kinds.length);
      for (let item = 0; item < kinds.length; item++) kinds[item] = passes(item) ? 0 : -1;
      return kinds;
    },
  };
}
