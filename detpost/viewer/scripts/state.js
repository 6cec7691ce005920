// What is on the screen, kept in the address. Reload, Back, Forward and a copied link all come through `readState`.

/** @type {State} */
const DEFAULT_STATE = {
  panel: 0,
  tab: "",
  conf: Number.NaN,
  own: [],
  classes: [],
  show: "",
  cell: [],
  search: "",
  classSearch: "",
  allClasses: 0,
  filters: 0,
  toggled: [],
  order: "",
  sort: "",
  at: 0,
  bare: 0,
  image: "",
  item: -1,
  sides: "",
  zoom: [],
  original: 0,
  tool: "",
  points: [],
  name: "",
};

const QUIET_MS = 250;

let currentState = readState();
let addressTimer = 0;
/** @type {string} The keys that the newest history entry is still being adjusted in. */
let adjustedKeys = "";
/** @type {(state: State, isRestored: boolean) => void} */
let stateListener = () => {};

/** @returns {State} */
function readState() {
  const given = new URLSearchParams(location.hash.slice(1));
  const entries = Object.entries(DEFAULT_STATE).map(([key, fallback]) => {
    const text = given.get(key);
    if (!text) return [key, fallback];
    if (typeof fallback === "string") return [key, text];
    const numbers = text.split(",").map(Number);
    if (!numbers.every(Number.isFinite)) return [key, fallback];
    return [key, Array.isArray(fallback) ? numbers : numbers[0]];
  });
  return Object.fromEntries(entries);
}

function address() {
  const fields = Object.entries(currentState)
    .filter(([key, value]) => String(value) !== String(DEFAULT_STATE[/** @type {keyof State} */ (key)]))
    .map(([key, value]) => `${key}=${Array.isArray(value) ? value : encodeURIComponent(value)}`);
  return `#${fields.join("&")}`;
}

function saveAddress() {
  clearTimeout(addressTimer);
  if (addressTimer) history.replaceState(null, "", address());
  addressTimer = 0;
}

export function getState() {
  return currentState;
}

/** @param {(state: State, isRestored: boolean) => void} listener */
export function watchState(listener) {
  stateListener = listener;
  history.scrollRestoration = "manual";
  addEventListener("popstate", () => {
    clearTimeout(addressTimer);
    addressTimer = 0;
    adjustedKeys = "";
    currentState = readState();
    listener(currentState, true);
  });
  // Reloading and copying the address both start by leaving the page.
  addEventListener("blur", saveAddress);
  addEventListener("beforeunload", saveAddress);
  listener(currentState, true);
}

/**
 * Take a step that Back undoes.
 * @param {Partial<State>} changes
 */
export function go(changes) {
  saveAddress();
  const before = address();
  currentState = { ...currentState, ...changes };
  adjustedKeys = "";
  if (address() !== before) history.pushState(null, "", address());
  stateListener(currentState, false);
}

/**
 * Note a change that makes no step of its own, and is on the screen already. Browsers limit how often the address
 * may change, so it follows after a pause.
 * @param {Partial<State>} changes
 */
export function remember(changes) {
  currentState = { ...currentState, ...changes };
  clearTimeout(addressTimer);
  addressTimer = setTimeout(saveAddress, QUIET_MS);
}

/**
 * As `go`, for a slider, a text field or a gesture. All changes until the next pause are one step.
 * @param {Partial<State>} changes
 */
export function adjust(changes) {
  const keys = Object.keys(changes).join();
  if (keys === adjustedKeys && addressTimer) {
    remember(changes);
    stateListener(currentState, false);
    return;
  }
  go(changes);
  adjustedKeys = keys;
  remember({});
}

/**
 * Go to a panel without any filter. What is unfolded stays so.
 * @param {Partial<State>} place
 */
export function startOver(place) {
  const { allClasses, filters, toggled } = currentState;
  go({ ...DEFAULT_STATE, allClasses, filters, toggled, ...place });
}

/**
 * Show the images that some filters select, from the top.
 * @param {Partial<State>} filters
 */
export function showImages(filters) {
  go({ tab: "", at: 0, show: "", cell: [], ...filters });
}
