// The page's data, as write.py and the views in Python make it, and the types that the scripts share.

type Tone = "plain" | "good" | "unsure" | "bad";
type Point = [number, number];
type Child = Node | string | false | null | undefined;

interface Statement {
  text: string;
  tone: Tone;
}

interface PageData {
  report: {
    command: string;
    /** The first is the headline. */
    lines: Statement[];
    facts: string[];
    sections: { title: string; lines: string[]; tone: Tone; isPreformatted: boolean }[];
    table: Statement[][];
  };
  panels: PanelData[];
  /** The sources' folders, percent-encoded. A page for sharing has none. */
  roots: Root[];
  /** A gallery has its files in this folder, and a single file has its images here. */
  folder?: string;
  embedded?: Record<string, string>;
}

interface Root {
  url: string;
  relative: string | null;
  /** The key of a file in it. */
  probe: string | null;
  path: string;
}

interface PanelData {
  view: "run" | "diff" | "eval" | "suspects";
  title: string;
  run: string | null;
  kinds: string[];
  classes: [id: number, label: string, colour: string][];
  images: ImageRow[];
  perChunk: number;
  chunks: (string | null)[];
  columns: string;
  settings: Settings;
}

interface ImageRow {
  title: string;
  /** How many rows of the columns are this image's. */
  items: number;
  /** The key, percent-encoded, where the title is not it. */
  path?: string;
  root?: number;
  frame?: number;
  time?: number;
  size?: Point;
  /** What the boxes are measured in, if not in the image's pixels. */
  space?: Point;
  preview?: string;
  hasCopy?: boolean;
  hasSource?: boolean;
  lacksShapes?: boolean;
  /** Why there are no results. */
  error?: string;
  /** Why the source cannot be shown. */
  problem?: string;
  /** Why the results may not cover the source. */
  doubt?: string;
  cutOffAt?: number;
  mismatch?: string;
}

/** A row, with what the page works out for it. */
interface PageImage extends ImageRow {
  index: number;
  first: number;
  /** Its name in the address: the title, made unique. */
  id: string;
  /** Of the items that the filters ask for: how many are above the threshold and under it, and the best of each. */
  count: number;
  best: number;
  countBelow: number;
  bestBelow: number;
  searchText?: string;
}

/** An entry for each item. Each view has only its own further columns. */
interface Columns {
  kinds: number[];
  classes: number[];
  scores: number[];
  listed: number[];
  partners: number[];
  stops: number[];
  above: number[];
  classesB: number[];
  scoresA: number[];
  scoresB: number[];
  verdicts: number[];
  /** The images' indices, in the order of their names. */
  byName: number[];
}

interface Settings {
  hasScores: boolean;
  /** null stands for all the boxes that the results list. */
  start: number | null;
  lowest?: number;
  recorded?: number | null;
  floor?: number | null;
  byClass?: Point[];
  recordedByClass?: Point[];
  // Of a run.
  regions?: Point[][];
  someClasses?: boolean;
  wholeVideos?: boolean;
  // Of a diff.
  stops?: (number | null)[];
  counted?: string[];
  comparesScores?: boolean;
  measure?: string | null;
  sides?: [string, string];
  statistics?: Record<string, Record<string, number> | null>;
  // Of an evaluation.
  best?: { conf: number | null; f1: number } | null;
  coco?: Record<string, Record<string, number | null>>;
  topK?: Record<string, number | null>;
  classFigures?: string;
}

interface ClassFigures {
  figures: [ap: number | null, ap50: number | null, bestF1: number | null, conf: number | null][];
  /** Precision in thousandths at 101 recalls: for IoU 0.5, for 0.75, and the mean over 0.5 to 0.95. */
  curves: (number[][] | null)[];
}

interface Panel extends Omit<PanelData, "images" | "columns" | "classes"> {
  images: PageImage[];
  byName: PageImage[];
  byId: Map<string, PageImage>;
  columns: Columns;
  classes: Map<number, { label: string; colour: string }>;
  classFigures: ClassFigures | null;
}

interface Shapes {
  mask?: string;
  rotated?: string;
  points?: { limbs: string; dots: string }[];
}

interface MarkDetails {
  also?: Point[];
  track?: number;
  colour?: string;
  interpolated?: boolean;
  below?: boolean;
  /** Whether the change is a fix or a regression, and why. */
  judged?: string;
  fromBelow?: boolean;
  detectedAs?: number;
  object?: number;
  iou?: number;
  similarity?: number;
  shapes?: Shapes;
}

type PackedMark = [side: number, classId: number, score: number | null, number, number, number, number, MarkDetails?];

interface Mark extends MarkDetails {
  side: number;
  classId: number;
  score: number | null;
  box: [left: number, top: number, right: number, bottom: number];
}

/** Everything that is on the screen. An empty or NaN value stands for the view's default. */
interface State {
  panel: number;
  tab: string;
  conf: number;
  /** Class ids and their thresholds, in turn. */
  own: number[];
  classes: number[];
  show: string;
  /** The true and the predicted class of a cell of the confusion matrix. */
  cell: number[];
  search: string;
  classSearch: string;
  allClasses: number;
  /** Whether the filters are unfolded on a narrow screen. */
  filters: number;
  /** The report's sections that the reader has opened or closed. */
  toggled: number[];
  order: string;
  sort: string;
  at: number;
  bare: number;
  image: string;
  item: number;
  sides: string;
  /** The magnification, and the centre as fractions of the image. */
  zoom: number[];
  original: number;
  tool: string;
  points: number[];
  name: string;
}

interface Thresholds {
  conf: number | null;
  byClass: Map<number, number>;
}

interface Kind {
  label: string;
  help: string;
  colour: string;
  /** It is context: drawn thinly, and named only when pointed at. */
  isQuiet?: boolean;
}

/** A choice under "Show". */
interface Group {
  id: string;
  label: string;
  help?: string;
  colour?: string;
  /** The kinds of item that it is about. */
  kinds: string[];
  /** Narrows it to some of those items. */
  only?: (item: number) => boolean;
  /** Decides on an image, given how many such items it has. Without it, one is enough, and items are counted. */
  holds?: (image: PageImage, count: number, state: State) => boolean;
  /** It is offered only if some image is in it. */
  isRare?: boolean;
}

interface View {
  kinds: Record<string, Kind>;
  groups(state: State): Group[];
  firstGroup(state: State): string;
  /** The first is the default. */
  orders: Record<string, string>;
  /** What an item is called: the singular and the plural. */
  noun: [string, string];
  sliderLabel: string;
  /** The names of the two sides, and the one that is drawn dashed. */
  sides?: { names: [string, string]; dashed: number; first: string };
  /** Return each item's index in the panel's kinds, or -1 for one that the thresholds hide. */
  kindsAt(thresholds: Thresholds): Int8Array;
  /** Return why an image without boxes cannot be called empty. */
  doubtOf?(image: PageImage, state: State): string | undefined;
  /** Return each item's cell of the confusion matrix, or -1. */
  cellsAt?(kinds: Int8Array): Float64Array;
  /** Return what the model made of a missed object, given its place among the image's items. */
  whyMissed?(image: PageImage, place: number): string | undefined;
  readout?(scene: Scene): Child[];
  figures?(scene: Scene): Child[];
}

/** A panel under the present filters. */
interface Scene {
  panel: Panel;
  view: View;
  state: State;
  thresholds: Thresholds;
  kinds: Int8Array;
  group: Group;
  groups: Group[];
  /** The images whose name matches, and those of them that are shown, in order. */
  named: PageImage[];
  shown: PageImage[];
  /** Items of the chosen classes in the named images, by the word of their kind. */
  totals: Record<string, number>;
  groupCounts: number[];
  /** For each class, the images that have it among the items that the group is about. */
  classCounts: Map<number, number>;
  isChosen(item: number): boolean;
  isInFocus(item: number): boolean;
}

/** An item as it is drawn. */
interface Drawn {
  /** Among its image's items. */
  place: number;
  word: string;
  score: number;
  colour: string;
  isQuiet: boolean;
  marks: Mark[];
}
