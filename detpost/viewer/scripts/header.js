// The top of the page: the verdict first, then what it is about, and the tabs.

import { DATA } from "./data.js";
import { byId, fill, html, number, refill } from "./dom.js";
import { getState, go, remember, startOver } from "./state.js";

/** @type {Record<Tone, string>} */
const TONE_SIGNS = { plain: "", good: "✓", unsure: "?", bad: "✕" };
const MOST_LINES = 6;

/** @param {Tone} tone */
function toneSign(tone) {
  return tone !== "plain" && html("span", { class: `sign ${tone}`, "aria-hidden": true }, TONE_SIGNS[tone]);
}

export function showReport() {
  const { command, lines, facts, sections, table } = DATA.report;
  const [headline, ...checks] = lines;
  const listed = checks.map(({ text, tone }) => html("li", {}, toneSign(tone), html("span", {}, text)));
  byId("report").className = headline.tone;
  fill(byId("report"), [
    html("p", { class: "brand" }, html("b", {}, "detpost"), ` ${command}`),
    html("h1", { id: "headline" }, toneSign(headline.tone), html("span", {}, headline.text)),
    listed.length > 0 && html("ul", { id: "checks", class: listed.length > MOST_LINES ? "long" : null }, listed),
    html(
      "p",
      { id: "facts" },
      facts.map((fact) => html("span", {}, fact)),
    ),
    table.length > 0 && runsTable(table),
    html("div", { id: "sections" }, sections.map(reportSection)),
  ]);
}

/** @param {PageData["report"]["sections"][number]} section */
function reportSection({ title, lines, tone, isPreformatted }) {
  const body = isPreformatted
    ? html("pre", {}, lines.join("\n"))
    : html(
        "ul",
        {},
        lines.map((line) => html("li", {}, line)),
      );
  const count = !isPreformatted && html("span", { class: "count" }, number(lines.length));
  return html("details", { class: tone, ontoggle: rememberSections }, html("summary", {}, title, count), body);
}

function reportSections() {
  const elements = byId("sections").querySelectorAll("details");
  return DATA.report.sections.map(({ tone }, at) => ({ element: elements[at], startsOpen: tone !== "plain" }));
}

function rememberSections() {
  const toggled = reportSections().flatMap(({ element, startsOpen }, at) => (element.open === startsOpen ? [] : [at]));
  if (String(toggled) !== String(getState().toggled)) remember({ toggled });
}

/** @param {State} state */
export function restoreSections({ toggled }) {
  for (const [at, { element, startsOpen }] of reportSections().entries()) {
    element.open = startsOpen !== toggled.includes(at);
  }
}

/** @param {Statement[][]} rows */
function runsTable([headings, ...rows]) {
  const firstPanels = DATA.panels.flatMap((panel, index) => (panel.view === "eval" ? [index] : []));
  const body = rows.map(([name, ...cells], run) =>
    html(
      "tr",
      { "data-panel": firstPanels[run], onclick: () => startOver({ panel: firstPanels[run] }) },
      html("td", {}, html("button", { class: "link" }, name.text)),
      cells.map(({ text, tone }) => html("td", { class: tone }, text)),
    ),
  );
  const head = html(
    "tr",
    {},
    headings.map(({ text }) => html("th", {}, text)),
  );
  const help =
    "The interval says how far the boxes' AP might differ on another sample of as many images. " +
    "detpost diff --truth tells whether one run is better than another. Click a run for its mistakes.";
  return html(
    "div",
    { id: "runs" },
    html("div", { class: "scroll" }, html("table", {}, html("thead", {}, head), html("tbody", {}, body))),
    html("p", { class: "help" }, help),
  );
}

/**
 * Show the tabs of the present run: each of its panels, and the figures of the first.
 * @param {Scene} scene
 * @param {number} current The index of the scene's panel.
 */
export function showTabs({ state }, current) {
  const main = DATA.panels[current].view === "suspects" ? current - 1 : current;
  const { title, view, run } = DATA.panels[main];
  const tabs = [{ title, panel: main, tab: "" }];
  if (DATA.panels[main + 1]?.view === "suspects")
    tabs.push({ title: DATA.panels[main + 1].title, panel: main + 1, tab: "" });
  if (view !== "run") tabs.push({ title: "Figures", panel: main, tab: "figures" });
  const buttons = tabs.map(({ title, panel, tab }) => {
    const onclick = () => (panel === current ? go({ tab, at: 0 }) : startOver({ panel, tab }));
    const isCurrent = panel === current && (state.tab === "figures") === (tab === "figures");
    return html("button", { "data-id": title, "aria-current": isCurrent, onclick }, title);
  });
  byId("tabs").hidden = tabs.length < 2;
  refill(byId("tabs"), [...buttons, run && html("span", { class: "faint" }, `of ${run}`)]);
  for (const row of document.querySelectorAll("#runs [data-panel]")) {
    row.classList.toggle("current", row.getAttribute("data-panel") === String(main));
  }
}
