// Turn the mouse, the wheel and fingers into taps, drags, swipes and zooms.

const TAP_PIXELS = 6;
const SWIPE_PIXELS = 60;
const DOUBLE_TAP_MS = 320;

/**
 * Points are in the pixels of the window.
 * @typedef {object} Gestures
 * @property {(point: Point) => void} tap
 * @property {(point: Point) => void} doubleTap
 * @property {(start: Point, last: Point, point: Point) => void} drag
 * @property {(direction: number) => void} swipe 1 for the next image, -1 for the previous one.
 * @property {(factor: number, from: Point, to: Point) => void} zoom What was at `from` goes to `to`.
 */

/**
 * @param {Point} a
 * @param {Point} b
 */
function distance(a, b) {
  return Math.hypot(a[0] - b[0], a[1] - b[1]);
}

/**
 * @param {Point} a
 * @param {Point} b
 * @returns {Point}
 */
function midpoint(a, b) {
  return [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2];
}

/**
 * @param {HTMLElement} element
 * @param {Gestures} gestures
 */
export function bindGestures(element, gestures) {
  /** @type {Map<number, Point>} */
  const pointers = new Map();
  /** @type {Point} */
  let start = [0, 0];
  /** @type {"tap" | "drag" | "pinch"} */
  let gesture = "tap";
  let lastTap = { time: Number.NEGATIVE_INFINITY, point: start };

  element.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    element.setPointerCapture(event.pointerId);
    start = [event.clientX, event.clientY];
    pointers.set(event.pointerId, start);
    gesture = pointers.size > 1 ? "pinch" : "tap";
  });

  element.addEventListener("pointermove", (event) => {
    const last = pointers.get(event.pointerId);
    /** @type {Point} */
    const point = [event.clientX, event.clientY];
    if (!last || (gesture === "tap" && distance(start, point) < TAP_PIXELS)) return;
    pointers.set(event.pointerId, point);
    const other = [...pointers.values()].find((place) => place !== point);
    if (other) {
      gestures.zoom(
        distance(point, other) / Math.max(1, distance(last, other)),
        midpoint(last, other),
        midpoint(point, other),
      );
    } else if (gesture !== "pinch") {
      gesture = "drag";
      gestures.drag(start, last, point);
    }
  });

  element.addEventListener("pointerup", (event) => {
    if (!pointers.delete(event.pointerId)) return;
    const [across, down] = [event.clientX - start[0], event.clientY - start[1]];
    const isSwipe = event.pointerType === "touch" && Math.abs(across) > Math.max(SWIPE_PIXELS, 2 * Math.abs(down));
    if (gesture === "drag" && isSwipe) gestures.swipe(-Math.sign(across));
    if (gesture !== "tap") return;
    const isSecond = event.timeStamp - lastTap.time < DOUBLE_TAP_MS && distance(lastTap.point, start) < 4 * TAP_PIXELS;
    lastTap = { time: isSecond ? Number.NEGATIVE_INFINITY : event.timeStamp, point: start };
    if (isSecond) gestures.doubleTap(start);
    else gestures.tap(start);
  });

  element.addEventListener("pointercancel", (event) => pointers.delete(event.pointerId));

  element.addEventListener(
    "wheel",
    (event) => {
      event.preventDefault();
      const pixels = event.deltaY * (event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30);
      // A pinch on a touchpad comes as the wheel with Ctrl, in much smaller steps.
      const speed = event.ctrlKey && Math.abs(pixels) < 50 ? 0.01 : 0.002;
      gestures.zoom(Math.exp(-pixels * speed), [event.clientX, event.clientY], [event.clientX, event.clientY]);
    },
    { passive: false },
  );
}
