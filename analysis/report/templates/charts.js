"use strict";
// Users' text enters the page only through text nodes, or escaped for plotly.js.
const data = JSON.parse(document.getElementById("data").textContent);
const DASHES = { "-": ["solid", ""], "--": ["dash", "6 3"], ":": ["dot", "2 3"], "-.": ["dashdot", "6 2 2 2"] };
const SYMBOLS = { o: "circle", s: "square", "^": "triangle-up", D: "diamond", v: "triangle-down", P: "cross", "*": "star", X: "x", "|": "line-ns-open" };

function make(tag, attributes, ...children) {
  const node = ["svg", "path"].includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const pieces = (text, width) => text.match(new RegExp(`.{1,${width}}(?:\\s|$)|.{1,${width}}`, "gsu")) ?? [];
const wrapped = (text, width) => pieces(text, width).map(escaped).join("<br>");
const written = (value, percent) => (value === null ? "-" : percent ? `${(100 * value).toFixed(1)}%` : value.toFixed(2));
const isBounded = (line, i) => line.low.length > 0 && line.low[i] !== null && line.high[i] !== null;
// A point that is marked on its curve, such as the one after the last encounter.
const isLandmark = (line) => Boolean(line.role) && !line.dash && line.marker !== "|";

// Charts are always drawn for white paper. The style sheet inverts them on a dark screen.
function traces(chart, line) {
  const forest = chart.rows.length > 0, { y, low, high, colour } = line, x = line.drawnX ?? line.x;
  const main = {
    x: forest ? y : x, y: forest ? x : y,
    mode: !line.dash ? "markers" : line.marker && x.length <= 15 ? "lines+markers" : "lines",
    line: { color: colour, width: line.role ? 1.2 : 1.8, dash: DASHES[line.dash || "-"][0] },
    marker: { color: colour, symbol: SYMBOLS[line.marker], size: 7 },
  };
  if (isLandmark(line)) Object.assign(main.marker, { color: "#ffffff", size: 9, line: { color: colour, width: 2 } });
  const known = (line.bars ?? [...x.keys()]).filter((i) => isBounded(line, i));
  if (!known.length) return [main];
  if (line.bars === null) {
    const round = (there, back) => [...known.map((i) => there[i]), ...known.map((i) => back[i]).reverse()];
    return [{ x: round(x, x), y: round(high, low), mode: "none", fill: "toself", fillcolor: `${colour}22` }, main];
  }
  // One trace holds all the bars, with a null between each two.
  const along = known.flatMap((i) => [x[i], x[i], null]), ends = known.flatMap((i) => [low[i], high[i], null]);
  const stroke = line.dash ? { color: `${colour}99`, width: 1 } : { color: colour, width: 2 };
  return [{ x: forest ? ends : along, y: forest ? along : ends, mode: "lines", line: stroke }, main];
}

function layout(chart, lines) {
  const axis = (title) => ({
    title: { text: title.split(/ (?=\()/).map((part) => wrapped(part, 32)).join("<br>"), standoff: 6, font: { size: 12 } },
    automargin: true, fixedrange: true, gridcolor: "#e8e8e8", zerolinecolor: "#e8e8e8",
  });
  const values = { ...axis(chart.y_label), range: chart.limits?.slice(), tickformat: chart.percent ? ".0%" : "", zerolinecolor: "#999999" };
  const along = { ...axis(chart.x_label), fixedrange: false, type: chart.log_x ? "log" : "linear", showgrid: false, ticks: "outside" };
  if (chart.log_x) Object.assign(along, chart.ticks.length ? { tickvals: chart.ticks } : { dtick: 1 });
  const rows = {
    ...axis(""), showgrid: false, zeroline: false, range: [chart.rows.length - 0.5, -0.5],
    tickvals: chart.rows.map((_, i) => i), ticktext: chart.rows.map((row) => wrapped(row, 22)),
  };
  const rowHeight = Math.max(10 * lines.length, 8 + 15 * Math.max(...chart.rows.map((row) => pieces(row, 22).length)));
  return {
    ...(chart.rows.length ? { xaxis: values, yaxis: rows, height: 70 + rowHeight * chart.rows.length } : { xaxis: along, yaxis: values, height: 260 }),
    margin: { l: 10, r: 10, t: 8, b: 10 }, showlegend: false, hovermode: false,
    paper_bgcolor: "#0000", plot_bgcolor: "#0000", font: { color: "#1c1c1c", family: "system-ui, sans-serif", size: 12 },
  };
}

function legendKey(line, colour) {
  let d = "M0 5H26";
  if (!line.dash) d = line.marker === "|" ? "M13 0V10" : "M9.5 5a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0";
  const fill = isLandmark(line) ? "none" : colour;
  return make("svg", {}, make("path", { d, fill, stroke: colour, "stroke-width": 2, "stroke-dasharray": DASHES[line.dash || "-"][1] }));
}

// Lists every line's value at the step or row nearest the pointer, and the arrow keys move it one step.
// The labels of plotly.js show one curve, or are cut off by a small panel.
function addReadout(plot, chart, shownLines) {
  const forest = chart.rows.length > 0, box = make("div", { class: "readout", role: "status", hidden: "" });
  const placeOf = (x) => (forest ? Math.round(x) : x);
  const lines = () => shownLines().filter((line) => line.marker !== "|");
  const places = () => [...new Set(lines().flatMap((line) => line.x.map(placeOf)))].sort((a, b) => a - b);
  const named = (x) => (forest ? chart.rows[x] : `${chart.x_label}: ${+x.toFixed(1)}`);
  const pixel = (x) => {
    const axis = plot._fullLayout[forest ? "yaxis" : "xaxis"];
    return axis._offset + axis.d2p(x);
  };
  let current = null, pointer = null;

  function reading(line) {
    let i = line.x.findIndex((x) => placeOf(x) === current), name = [line.name, line.role].filter(Boolean).join(", ");
    if (i < 0 && line.dash && line.x.length === 2 && line.y[0] === line.y[1] && line.role) i = 0; // a level, such as chance
    if (i < 0 && !line.dash && !forest) {
      // A lone point is narrower than a pointer can aim.
      i = (line.drawnX ?? line.x).findIndex((x) => Math.abs(pixel(x) - pointer) < 8);
      if (i >= 0) name += ` (${named(line.x[i])})`;
    }
    if (i < 0) return [];
    const interval = isBounded(line, i) ? ` [${written(line.low[i], chart.percent)}, ${written(line.high[i], chart.percent)}]` : "";
    return make("div", {}, legendKey(line, line.colour), `${name} `, make("b", {}, written(line.y[i], chart.percent)), interval);
  }
  function show(place, at) {
    if (place === undefined || !plot._fullLayout) return;
    current = place;
    pointer = at ?? pixel(place);
    box.replaceChildren(make("b", {}, named(place)), ...lines().flatMap(reading));
    box.hidden = false;
    // Below or above the panel, where it covers no curve, and inside the window.
    const frame = plot.getBoundingClientRect(), room = document.documentElement.clientWidth - frame.left - box.offsetWidth - 8;
    box.style.left = `${Math.min(0, room)}px`;
    box.style.top = `${frame.bottom + box.offsetHeight < innerHeight ? frame.height : Math.max(24 - box.offsetHeight, 24 - frame.top)}px`;
    if (!forest) plot.style.setProperty("--cursor", `${pixel(place)}px`);
  }
  function point(event) {
    if (!plot._fullLayout) return;
    const frame = plot.getBoundingClientRect(), at = forest ? event.clientY - frame.top : event.clientX - frame.left;
    const distance = (x) => Math.abs(pixel(x) - at), all = places();
    show(all.reduce((best, x) => (distance(x) < distance(best) ? x : best), all[0]), at);
  }
  function hide() {
    box.hidden = true;
    plot.style.removeProperty("--cursor");
  }
  for (const name of ["mousemove", "click"]) plot.addEventListener(name, point);
  plot.addEventListener("pointerdown", () => plot.focus({ preventScroll: true }));
  plot.addEventListener("mouseleave", hide);
  plot.addEventListener("blur", hide);
  plot.addEventListener("keydown", (event) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key], all = places();
    if (by) show(all[all.indexOf(current) + by]);
  });
  plot.after(box);
}

// Panels are drawn one at a time, so that the page can be read meanwhile.
let drawing = Promise.resolve();

function panelNode(chart, { title, lines }, hidden) {
  const plot = make("div", { class: "plot", tabindex: 0, style: `height: ${layout(chart, lines).height}px` });
  const node = make("div", {}, make("h4", {}, title), plot);
  const shownLines = () => lines.filter((line) => !hidden.has(line.name) && !hidden.has(line.role));
  let width = 0;
  async function draw() {
    await new Promise((done) => setTimeout(done));
    const drawn = shownLines().sort((a, b) => isLandmark(a) - isLandmark(b)).flatMap((line) => traces(chart, line));
    const size = { ...layout(chart, lines), width };
    await Plotly.newPlot(plot, drawn, size, { displayModeBar: false, showTips: false });
    // Printing runs no script at the paper's width, so the picture must be able to scale.
    for (const svg of plot.querySelectorAll(".main-svg")) svg.setAttribute("viewBox", `0 0 ${size.width} ${size.height}`);
  }
  const redraw = () => (drawing = drawing.then(draw));
  // A folded panel has no width until it is opened.
  new ResizeObserver(() => {
    if (!plot.clientWidth || plot.clientWidth === width) return;
    width = plot.clientWidth;
    redraw();
  }).observe(plot);
  // plotly.js would take a swipe for a zoom, and stop the page from scrolling.
  plot.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  addReadout(plot, chart, shownLines);
  return { node, redraw };
}

function chartNode(chart) {
  const hidden = new Set(), legend = make("div", { class: "legend" });
  const panels = chart.panels.map((panel) => panelNode(chart, panel, hidden));
  const lines = chart.panels.flatMap((panel) => panel.lines).sort((a, b) => Boolean(a.role) - Boolean(b.role));
  for (const [name, [line]] of Map.groupBy(lines, (line) => line.role || line.name)) {
    if (!name) continue;
    const button = make("button", { "aria-pressed": true, title: "Show or hide" }, legendKey(line, line.role ? "#777777" : line.colour), name);
    button.addEventListener("click", () => {
      if (!hidden.delete(name)) hidden.add(name);
      button.setAttribute("aria-pressed", !hidden.has(name));
      for (const panel of panels) panel.redraw();
    });
    legend.append(button);
  }
  const grid = make("div", { class: chart.rows.length || panels.length === 4 ? "panels broad" : "panels" }, ...panels.map(({ node }) => node));
  return make("div", { class: "chart" }, legend, grid);
}

for (const [name, chart] of Object.entries(data.charts)) document.getElementById(`figure-${name}`).prepend(chartNode(chart));
// The page holds each PNG once, for the picture and for its link.
for (const link of document.querySelectorAll("a.png")) {
  link.href = link.closest("figure").querySelector("img").src;
  link.hidden = false;
}
addEventListener("beforeprint", () => {
  const closed = document.querySelectorAll("details:not([open])");
  for (const part of closed) part.open = true;
  addEventListener("afterprint", () => closed.forEach((part) => (part.open = false)), { once: true });
});
