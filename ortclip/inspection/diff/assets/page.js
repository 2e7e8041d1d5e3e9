"use strict";
// Names come from a model that may be hostile, so they only ever become text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const MOST_LINKS = 60;
const MOST_ROWS = 2000;
const MARGIN = 14;
const readers = data.items.map(() => []);
data.items.forEach((item, number) => item.reads.forEach(([source]) => readers[source].push(number)));
let zoom = 1;
let shown = null;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(byId("drawing").namespaceURI, tag), attributes, children);
const code = (lines) => html("pre", {}, ...lines.map((line) => html("span", {}, line)));

function link(text, action) {
  const button = html("button", { class: "link" }, text);
  button.onclick = action;
  return button;
}

// The address holds the place, so that the browser's back button works and a place can be shared.
function go(view, item) {
  openTab("graph");
  location.hash = item === undefined ? `${view}` : `${view}/${item}`;
}
const goToItem = (number) => go(data.items[number].view ?? shown ?? 0, number);
const itemLink = (number) => link(`${data.items[number].title} ${data.items[number].name}`, () => goToItem(number));

function itemLinks(title, numbers) {
  const unique = [...new Set(numbers)];
  const rest = unique.length > MOST_LINKS ? [html("p", {}, `and ${unique.length - MOST_LINKS} more`)] : [];
  return unique.length ? [html("h3", {}, title), ...unique.slice(0, MOST_LINKS).map(itemLink), ...rest] : [];
}

function drawBox(box, view) {
  const [[x, y], [width, height]] = [box.at, box.size];
  const [left, right] = [12 - width / 2, width / 2 - 12];
  const lines = [svg("text", { class: "title", x: left, y: -4 }, box.title)];
  lines.push(svg("text", { x: left, y: 13 }, box.note || box.name));
  if (box.note) lines.push(svg("text", { x: right, y: -4, "text-anchor": "end" }, box.name));
  const group = svg(
    "g",
    { class: `box ${box.status}${box.outside ? " outside" : ""}`, transform: `translate(${x} ${y})`, tabindex: 0, role: "button" },
    svg("rect", { x: -width / 2, y: -height / 2, width, height }),
    ...lines,
  );
  if (box.item !== undefined) group.dataset.item = box.item;
  group.onclick = () => (box.item === undefined ? go(box.view) : box.outside ? goToItem(box.item) : go(view, box.item));
  group.onkeydown = (event) => event.key === "Enter" && group.onclick();
  return group;
}

function drawEdge({ points: [x, y, ...rest], status }) {
  return svg("path", { class: `edge ${status}`, d: `M${x} ${y}C${rest.join(" ")}` });
}

function resize(factor) {
  zoom = Math.min(3, Math.max(0.1, factor));
  const [width, height] = data.views[shown].size.map((size) => size + 2 * MARGIN);
  filled(byId("drawing"), { viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}`, width: width * zoom, height: height * zoom }, []);
}

function trailOf(number) {
  return number === null ? [] : [...trailOf(data.views[number].parent), number];
}

function drawView(number) {
  const view = data.views[number];
  shown = number;
  byId("shapes").replaceChildren(...view.edges.map(drawEdge), ...view.boxes.map((box) => drawBox(box, number)));
  byId("trail").replaceChildren(...trailOf(number).map((step) => link(data.views[step].title, () => go(step))));
  resize(Math.max(0.7, Math.min(1, byId("canvas").clientWidth / (view.size[0] + 4 * MARGIN))));
  byId("canvas").scrollTo(0, 0);
}

function describeView(number) {
  const stage = data.views[trailOf(number)[1]]?.title;
  if (!Object.hasOwn(data.formulas, stage)) {
    const hint = html("p", {}, "Click a box to open it. A dashed box lies outside the drawing, and leads to its own.");
    return data.overview.length ? [hint, html("h3", {}, "Changes in brief"), code(data.overview)] : [hint];
  }
  return [html("h2", {}, stage), html("h3", {}, "Read from the nodes"), code(data.formulas[stage].split("\n"))];
}

function describeItem(number) {
  const item = data.items[number];
  return [
    html("h2", {}, item.title),
    html("p", {}, item.status === "same" ? item.name : `${item.name} (${item.status})`),
    code(item.facts),
    ...itemLinks("Reads", item.reads.map(([source]) => source)),
    ...itemLinks("Read by", readers[number]),
  ];
}

function follow() {
  const [asked, item] = location.hash.slice(1).split("/").map((part) => parseInt(part, 10));
  const view = data.views[asked] ? asked : data.start;
  if (view !== shown) drawView(view);
  for (const box of document.querySelectorAll(".box")) {
    if (box.classList.toggle("selected", box.dataset.item === `${item}`)) box.scrollIntoView({ block: "nearest", inline: "nearest" });
  }
  byId("details").replaceChildren(...(data.items[item] ? describeItem(item) : describeView(view)));
}

function fillTable(id, rows, columns, query) {
  const found = rows.filter((row) => (row.text ?? row.name).toLowerCase().includes(query));
  const used = Object.entries(columns).filter(([, cell]) => rows.some((row) => cell(row) != null));
  const line = (row) => html("tr", { class: row.status ?? "" }, ...used.map(([, cell]) => html("td", {}, cell(row) ?? "")));
  const head = html("tr", {}, ...used.map(([title]) => html("th", {}, title)));
  const note = found.length > MOST_ROWS ? `${found.length - MOST_ROWS} more. Search to find them.` : found.length ? "" : "None.";
  byId(id).replaceChildren(html("table", {}, head, ...found.slice(0, MOST_ROWS).map(line)), html("h3", {}, note));
}

function search() {
  const query = byId("search").value.trim().toLowerCase();
  const hits = data.items.flatMap((item, number) => (`${item.title} ${item.name}`.toLowerCase().includes(query) ? [number] : []));
  const results = hits.length ? itemLinks(`${hits.length} found`, hits) : [html("p", {}, "No node matches.")];
  byId("results").replaceChildren(...(query ? results : []));
  const linked = (row, text) => (row.item === null ? text : link(text, () => goToItem(row.item)));
  fillTable("changes", data.changes, { Kind: (row) => row.subject, Change: (row) => linked(row, row.text) }, query);
  fillTable("parameters", data.parameters, {
    Name: (row) => linked(row, row.name),
    Shape: (row) => `[${row.shape.join(", ")}]`,
    Values: (row) => row.size.toLocaleString("en"),
    Status: (row) => (row.trained === undefined ? row.status : row.trained ? "trained" : `frozen: ${row.reason}`),
    "Computes in": (row) => row.precision,
    Group: (row) => row.group,
    "Largest change": (row) => row.largest,
    Relative: (row) => row.relative,
  }, query);
}

function openTab(name) {
  for (const button of document.querySelectorAll("[data-tab]")) {
    button.setAttribute("aria-current", button.dataset.tab === name);
    byId(button.dataset.tab).hidden = button.dataset.tab !== name;
  }
}

document.title = byId("title").textContent = `${data.a} → ${data.b}`;
byId("summary").textContent = data.summary;
for (const button of document.querySelectorAll("[data-tab]")) button.onclick = () => openTab(button.dataset.tab);
byId("search").oninput = search;
byId("smaller").onclick = () => resize(zoom / 1.25);
byId("larger").onclick = () => resize(zoom * 1.25);
search();
openTab(data.views.length ? "graph" : "changes");
document.querySelector("[data-tab=graph]").hidden = !data.views.length;
if (data.views.length) {
  window.onhashchange = follow;
  follow();
}
