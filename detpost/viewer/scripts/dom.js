// Building elements, and writing numbers. Children are added as nodes or text, so no data is ever parsed as markup.

/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => void)>} Attributes */

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id */
export function inputById(id) {
  return /** @type {HTMLInputElement} */ (byId(id));
}

/**
 * Replace an element's children. Those that are false or missing are passed over.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function fill(parent, children) {
  const fragment = document.createDocumentFragment();
  for (const child of children) {
    if (child) fragment.append(child);
  }
  parent.replaceChildren(fragment);
}

/**
 * A function listens to the event of its name, and a name that starts with -- is a property of the style.
 * @template {HTMLElement | SVGElement} T
 * @param {T} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function built(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined || value === null) continue;
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (name.startsWith("--")) element.style.setProperty(name, String(value));
    else element.setAttribute(name, String(value));
  }
  if (children.length) fill(element, children);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {...(Child | Child[])} children
 */
export function html(tag, attributes = {}, ...children) {
  return built(document.createElement(tag), attributes, children.flat());
}

/**
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {...(Child | Child[])} children
 */
export function svg(tag, attributes = {}, ...children) {
  return built(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children.flat());
}

/**
 * Replace children, and give the focus back to the control that has the same data-id.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function refill(parent, children) {
  const focused = parent.contains(document.activeElement) && document.activeElement?.getAttribute("data-id");
  fill(parent, children);
  const successor = focused && parent.querySelector(`[data-id="${CSS.escape(focused)}"]`);
  if (successor instanceof HTMLElement) successor.focus({ preventScroll: true });
}

const wholeNumbers = new Intl.NumberFormat("en");

/** @param {number} value */
export function number(value) {
  return wholeNumbers.format(value);
}

/**
 * @param {number} count
 * @param {string} singular
 */
export function counted(count, singular, plural = `${singular}s`) {
  return `${number(count)} ${count === 1 ? singular : plural}`;
}

/** @param {number} score */
export function scoreText(score) {
  return score > 0 && score < 0.01 ? score.toPrecision(1) : score.toFixed(2);
}

/**
 * Write three decimals as Python does, which rounds an exact half to the even digit.
 * @param {number | null} value
 */
export function figure(value) {
  if (value === null || Number.isNaN(value)) return "–";
  const isExactHalf = (value * 16) % 2 === 1;
  return (isExactHalf ? (2 * Math.round(value * 500)) / 1000 : value).toFixed(3);
}

/** @param {string} text */
export function sentence(text) {
  return `${text[0].toUpperCase()}${text.slice(1)}.`;
}

/**
 * @param {number} value
 * @param {number} low
 * @param {number} high
 */
export function clamp(value, low, high) {
  return Math.min(high, Math.max(low, value));
}

let toastTimer = 0;

/** @param {string} text */
export function toast(text) {
  const element = byId("toast");
  element.textContent = text;
  element.togglePopover(false); // to come back above a dialog that has opened since
  element.togglePopover(true);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => element.togglePopover(false), 3000 + 50 * text.length);
}
