const { steps, curveSteps, hasPicks, facts, kinds, unit, percent } = data.table;
const TIE = -1, UNSCORED = -2;
const byId = (id) => document.getElementById(id);
const numbers = (values) => values.map((value) => make("td", { class: "number" }, written(value, percent)));
const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

function factChart(fact) {
  const common = { low: [], high: [], bars: null, marker: "o", dash: "-", role: "" };
  const lines = fact.curves.map(([kind, y]) => ({ ...common, name: kinds[kind][0], colour: kinds[kind][1], x: curveSteps, y }));
  const floor = lines.flatMap((line) => line.y).reduce((least, value) => Math.min(least, value ?? Infinity), Infinity);
  const marks = { name: "", role: "injection", marker: "|", dash: "", colour: "#777777", x: fact.injections, y: fact.injections.map(() => floor) };
  if (marks.x.length) lines.push({ ...common, ...marks });
  return chartNode({ panels: [{ title: "", lines }], x_label: "step", y_label: unit, percent, rows: [] });
}

function choiceNodes([, , target, choices], pick) {
  if (!choices.length) return [];
  const nodes = choices.map((choice) => make("span", { class: "choice" }, choice));
  if (pick === TIE) return [...nodes, make("i", {}, "a tie, which counts as wrong")];
  if (pick === UNSCORED) return [...nodes, make("i", {}, "not scored")];
  nodes[pick].classList.add(choices[pick].trim() === target.trim() ? "right" : "wrong");
  return nodes;
}

// Fills one list a probe with its choices at the step that the slider is on.
function stepSlider(fact, lists) {
  const bytes = Uint8Array.from(atob(fact.picks), (letter) => letter.charCodeAt(0));
  const inflated = new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
  const last = steps.length - 1, label = make("output", {});
  const slider = make("input", { type: "range", max: last, value: last, "aria-label": "Scored step" });
  async function show() {
    const picks = new Int16Array(await inflated), row = slider.valueAsNumber; // (probes, steps)
    fact.probes.forEach((probe, i) => lists[i].replaceChildren(...choiceNodes(probe, picks[i * steps.length + row])));
    label.textContent = `Picked at step ${steps[row]}`;
  }
  // A finger cannot hit one of thousands of steps.
  function nudge(by, sign, name) {
    const button = make("button", { "aria-label": name }, sign);
    button.addEventListener("click", () => {
      slider.stepUp(by);
      show();
    });
    return button;
  }
  slider.addEventListener("input", show);
  show();
  return make("div", { class: "slider" }, label, nudge(-1, "‹", "Earlier step"), slider, nudge(1, "›", "Later step"));
}

// A probe's replies over training. Each holds from its step until the next one listed.
function replyNodes(replies) {
  if (!replies.length) return [];
  const items = replies.flatMap(([step, text, answered]) =>
    [make("dt", {}, `from step ${step}`), make("dd", {}, make("bdi", { class: answered ? "reply right" : "reply wrong" }, text.trim() || "(nothing)"))]);
  return [make("dl", { class: "replies", "aria-label": "Replies" }, ...items)];
}

function detail(fact) {
  const lists = fact.probes.map(() => make("div", { class: "choices" }));
  const head = make("tr", {}, ...["kind", "probe", "first", "last"].map((name) => make("th", { class: name === "probe" ? "text" : "" }, name)));
  const probes = fact.probes.map(([kind, input, target, , ends, replies], i) =>
    make("tr", {}, make("td", {}, kind), make("td", { class: "text" }, `${input} `, make("b", {}, target), lists[i], ...replyNodes(replies)), ...numbers(ends)));
  const cell = make("td", { colspan: COLUMNS.length }, factChart(fact));
  if (hasPicks && fact.probes.some(([, , , choices]) => choices.length)) cell.append(stepSlider(fact, lists));
  cell.append(make("table", {}, make("tbody", {}, head, ...probes)));
  return make("tr", { class: "detail" }, cell);
}

const COLUMNS = ["fact", "arm", "first", "last", "change", "text"];
const entries = facts.map((fact) => {
  const button = make("button", { "aria-expanded": false }, String(fact.fact));
  const probes = fact.probes.map(([, input, target]) => `${input} ${target}`), text = fact.passage || probes[0];
  const row = make("tr", { class: "fact" }, make("td", {}, button), make("td", {}, fact.arm),
    ...numbers([fact.first, fact.last, fact.change]), make("td", { class: "text" }, make("div", {}, text)));
  const entry = { ...fact, text, row, opened: null, words: folded([fact.passage, ...probes].join("\n")) };
  row.addEventListener("click", () => {
    entry.opened?.remove();
    entry.opened = entry.opened ? null : detail(fact);
    if (entry.opened) row.after(entry.opened);
    button.setAttribute("aria-expanded", Boolean(entry.opened));
  });
  byId("rows").append(row);
  return entry;
});

const collator = new Intl.Collator(undefined, { numeric: true });
for (const column of COLUMNS) {
  const head = make("th", { scope: "col", class: column === "text" ? "text" : "" }, make("button", {}, column));
  head.addEventListener("click", () => {
    const sign = head.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of byId("columns").children) other.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    // A missing value comes last either way.
    entries.sort(({ [column]: a }, { [column]: b }) => (a === null) - (b === null) || sign * (typeof a === "string" ? collator.compare(a, b) : a - b));
    for (const { row, opened } of entries) byId("rows").append(row, ...(opened ? [opened] : []));
  });
  byId("columns").append(head);
}

function filter() {
  const words = folded(byId("search").value).split(/\s+/).filter(Boolean), arm = byId("arm").value;
  const number = words.length === 1 && entries.find((entry) => String(entry.fact) === words[0]);
  for (const entry of entries) {
    const found = number ? entry === number : words.every((word) => entry.words.includes(word));
    entry.row.hidden = !found || Boolean(arm && entry.arm !== arm);
    if (entry.opened) entry.opened.hidden = entry.row.hidden;
  }
  byId("count").textContent = `${entries.filter((entry) => !entry.row.hidden).length} of ${entries.length} facts`;
}
for (const id of ["search", "arm"]) byId(id).addEventListener("input", filter);
// After Back, the browser refills the fields once the page has loaded, and sends no input event.
addEventListener("pageshow", () => setTimeout(filter));
filter();
