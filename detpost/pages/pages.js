"use strict";
const DATA = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");

// Children are appended as nodes or text, so nothing from the data is ever parsed as markup.
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const tableRow = (tag, cells, attributes = {}) =>
  html("tr", attributes, ...cells.map((cell) => html(tag, cell === 0 ? { class: "faint" } : {},
    typeof cell === "number" ? number(cell) : cell)));

// A section with nothing to say is not shown.
function fillSection(id, children) {
  byId(id).append(...children);
  byId(id).closest("section").hidden = !children.length;
}

// `keys` maps a key to what it does in the viewer.
function bindKeys(keys) {
  document.addEventListener("keydown", (event) => {
    const typing = event.target.tagName === "INPUT" ? event.key !== "Escape" : event.target.tagName === "SELECT" && !event.key.startsWith("Arrow");
    if (!keys[event.key] || typing || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
    if (event.key !== "Escape") byId("viewer").scrollIntoView({ block: "nearest" });
  });
}

// The paths of pages/shapes.py, for a group of the class "box".
function drawShapes({ mask, rotated, points = [] } = {}) {
  const path = (d, look) => d ? [svg("path", { d, class: `${look} halo` }), svg("path", { d, class: look })] : [];
  return [
    ...path(mask, "mask"), ...path(rotated, "rotated"),
    ...["limbs", "dots"].flatMap((part) => points.flatMap((group, index) => path(group[part], `${part} group${index}`))),
  ];
}

// An image, or a blank field, that fits `room`. `place` lays out a box and its caption on it.
function stage(knownSize, edges, room, thumbnail) {
  const reach = (axis) => edges.flatMap((box) => [box[axis], box[axis + 2]]);
  const size = knownSize ?? [0, 1].map((axis) => Math.max(1, ...reach(axis)));
  // Boxes beyond the image are a clue, so the view grows to hold them, within reason.
  const [left, top] = size.map((side, axis) => Math.max(-side / 2, Math.min(0, ...reach(axis))));
  const [right, bottom] = size.map((side, axis) => Math.min(side * 1.5, Math.max(side, ...reach(axis))));
  const pixel = Math.max((right - left) / room[0], (bottom - top) / room[1]); // of the screen, in those of the image
  const font = 12 * pixel, field = { width: size[0], height: size[1] }, taken = [];
  const view = svg("svg", { viewBox: [left, top, right - left, bottom - top].join(" "), height: Math.max(60, (bottom - top) / pixel), "font-size": font },
    thumbnail ? svg("image", { ...field, href: thumbnail, preserveAspectRatio: "none", opacity: 0.8 })
      : svg("rect", { ...field, class: "field" }));
  function place([x0, y0, x1, y1], text, under, minor) {
    const shape = { x: Math.min(x0, x1), y: Math.min(y0, y1), width: Math.abs(x1 - x0) || pixel, height: Math.abs(y1 - y0) || pixel };
    const width = text.length * font * 0.66, x = Math.max(left, Math.min(shape.x, right - width));
    const y = Math.min(bottom - font / 3, Math.max(top + font, under ? shape.y + shape.height + font : shape.y - font / 3));
    // A caption that would cover another shows only while its box is chosen.
    const quiet = minor || taken.some((at) => Math.abs(at.y - y) < font * 1.1 && at.x < x + width && x < at.x + at.width);
    if (!quiet) taken.push({ x, y, width });
    return { shape, x, y, quiet };
  }
  return { view, place };
}
