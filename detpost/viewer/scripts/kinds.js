// What each kind of change, mistake and suspect label is called, what it means, and its colour on a photo.

const RED = "#ff4d57";
const ORANGE = "#ff9433";
const YELLOW = "#ffd60a";
const GREEN = "#35d07f";
const BLUE = "#45c2ff";
const VIOLET = "#d38bff";
const PINK = "#ff9ec7";
const GREY = "#a9b4c2";
const WHITE = "#f4f6f9";

/** @type {Record<string, Kind>} */
export const CHANGE_KINDS = {
  lost: { label: "Lost", colour: RED, help: "Only A has the box." },
  gained: { label: "Gained", colour: GREEN, help: "Only B has the box." },
  relabelled: { label: "Relabelled", colour: VIOLET, help: "The same box has another class." },
  moved: { label: "Moved", colour: YELLOW, help: "An edge moved by more than the tolerance." },
  reshaped: { label: "Reshaped", colour: ORANGE, help: "The box held, but its mask, keypoints or angle changed." },
  rescored: { label: "Rescored", colour: BLUE, help: "The score drifted by more than the tolerance." },
  flicker: { label: "Flicker", colour: PINK, help: "The score barely changed, but crossed the threshold." },
  swapped: { label: "Swapped", colour: GREY, help: "A near tie went to a neighbouring box or a second label." },
  unchanged: { label: "Unchanged", colour: WHITE, help: "Both sides have it, within the tolerances.", isQuiet: true },
};

/** @type {Record<string, Kind>} */
export const MISTAKE_KINDS = {
  missed: { label: "Missed", colour: YELLOW, help: "An object that no box found." },
  background: { label: "Background", colour: RED, help: "A false box with no object there." },
  "wrong-class": { label: "Wrong class", colour: VIOLET, help: "A false box on an object of another class." },
  "poor-location": { label: "Poor location", colour: BLUE, help: "The right class, but an overlap (IoU) under 0.5." },
  duplicate: { label: "Duplicate", colour: ORANGE, help: "A second box on an object that was found." },
  right: { label: "Right", colour: GREEN, help: "Its overlap (IoU) is 0.5 or more.", isQuiet: true },
  found: { label: "Found", colour: GREEN, help: "An object that a box found.", isQuiet: true },
  ignored: { label: "Ignored", colour: GREY, help: "A box on a crowd or an ignored object.", isQuiet: true },
  crowd: { label: "Not scored", colour: GREY, help: "A crowd, or an object that was left out.", isQuiet: true },
};

/** @type {Record<string, Kind>} */
export const SUSPECT_KINDS = {
  missing: { label: "Missing", colour: RED, help: "The model sees an object that has no label." },
  "wrong-class": { label: "Wrong class", colour: VIOLET, help: "The model sees only another class there." },
  misplaced: { label: "Misplaced", colour: BLUE, help: "The label lies beside its object." },
  duplicate: { label: "Duplicate", colour: ORANGE, help: "The object is labelled twice." },
  label: { label: "Other label", colour: WHITE, help: "A label that raises no doubt.", isQuiet: true },
};

/**
 * Return a choice under "Show" for each of these kinds.
 * @param {Record<string, Kind>} kinds
 * @param {string[]} words
 * @returns {Group[]}
 */
export function kindGroups(kinds, words) {
  return words.map((word) => ({ ...kinds[word], id: word, kinds: [word] }));
}
