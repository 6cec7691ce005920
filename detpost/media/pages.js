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
