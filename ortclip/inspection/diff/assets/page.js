"use strict";
// Names come from a model that may be hostile, so they only ever become text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const [FIRST_LINKS, FIRST_LINES, FIRST_ROWS] = [30, 300, 1000];
const MARGIN = 14;
const canvas = byId("canvas");
const tabs = Object.keys(data.tables).filter((name) => data.tables[name].length || name === "changes");
if (data.views.length) tabs.unshift("graph");
const readers = data.items.map(() => []);
data.items.forEach((item, number) => item.reads.forEach((source) => readers[source].push(number)));
let place = {};
let zoom = 1;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(byId("drawing").namespaceURI, tag), attributes, children);

// The address holds the whole place, so that Back, reloading and shared links all return to it.
const address = (to) => `#${new URLSearchParams(Object.entries(to).filter(([, value]) => (value ?? "") !== ""))}`;
const link = (text, to) => html("a", { href: address(to) }, text);
const itemLink = (item) => link(`${data.items[item].title} ${data.items[item].name}`, { item });
const changeLink = (row) => link(row.Change, row.place);

// Fills `list` with the first entries, and returns the button that shows the rest.
function shortened(list, entries, render, most) {
  filled(list, {}, entries.slice(0, most).map(render));
  const button = html("button", { class: "more" }, `Show all ${entries.length.toLocaleString("en")}`);
  button.onclick = () => {
    filled(list, {}, entries.slice(most).map(render));
    list.children[most].focus();
    button.remove();
  };
  return entries.length > most ? button : "";
}

function links(title, entries, render = itemLink) {
  const list = html("div", {});
  return entries.length ? [html("h3", {}, title), list, shortened(list, entries, render, FIRST_LINKS)] : [];
}

function code(title, lines = []) {
  const list = html("pre", {});
  const line = (text) => html("span", { class: { "+ ": "added", "- ": "removed" }[text.slice(0, 2)] ?? "" }, text);
  return lines.length ? [html("h3", {}, title), list, shortened(list, lines, line, FIRST_LINES)] : [];
}

function drawBox(box) {
  const [[x, y], [width, height]] = [box.at, box.size];
  const [left, right] = [12 - width / 2, width / 2 - 12];
  const to = box.items ? { view: box.outside ? undefined : place.view, item: box.items[0] } : { view: box.view };
  return svg(
    "a",
    { class: `box ${box.status}${box.outside ? " outside" : ""}`, transform: `translate(${x} ${y})`, href: address(to) },
    svg("title", {}, box.items ? data.items[box.items[0]].name : data.views[box.view].summary),
    svg("rect", { x: -width / 2, y: -height / 2, width, height }),
    svg("text", { class: "title", x: left, y: -4 }, box.title),
    svg("text", { x: left, y: 13 }, box.note ?? box.name),
    svg("text", { x: right, y: -4, "text-anchor": "end" }, box.note == null ? "" : box.name),
  );
}

function drawEdge({ points: [x, y, ...rest], ends: [source, reader], status }) {
  return svg("path", { class: `edge ${status}${source > reader ? " back" : ""}`, d: `M${x} ${y}C${rest.join(" ")}` });
}

const extent = () => data.views[place.view].size.map((size) => size + 2 * MARGIN);

// The point in the middle of the canvas stays there.
function resize(factor) {
  const [[width, height], frame, before] = [extent(), canvas.getBoundingClientRect(), byId("drawing").getBoundingClientRect()];
  const [x, y] = [frame.x + canvas.clientWidth / 2, frame.y + canvas.clientHeight / 2];
  const growth = Math.min(3, factor) / zoom;
  zoom *= growth;
  filled(byId("drawing"), { viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}`, width: width * zoom, height: height * zoom }, []);
  const after = byId("drawing").getBoundingClientRect();
  canvas.scrollBy(after.x + (x - before.x) * growth - x, after.y + (y - before.y) * growth - y);
}

// Firefox's scrollIntoView misses boxes in a scaled drawing.
function reveal(box) {
  const [{ left, right, top, bottom }, frame] = [box.getBoundingClientRect(), canvas.getBoundingClientRect()];
  const beyond = (start, end, room) => Math.min(0, start - MARGIN) || Math.max(0, end + MARGIN - room);
  canvas.scrollBy(beyond(left - frame.x, right - frame.x, canvas.clientWidth), beyond(top - frame.y, bottom - frame.y, canvas.clientHeight));
}

const fitting = () => Math.min(1, (canvas.offsetWidth - 2) / extent()[0], (canvas.offsetHeight - 2) / extent()[1]);
const trailOf = (number) => (number === null ? [] : [...trailOf(data.views[number].parent), number]);

function drawView() {
  const view = data.views[place.view];
  view.boxes.sort((a, b) => a.at[1] - b.at[1]);
  byId("shapes").replaceChildren(...view.edges.map(drawEdge), ...view.boxes.map(drawBox));
  byId("trail").replaceChildren(...trailOf(place.view).map((view) => link(data.views[view].title, { view })));
  byId("trail").scrollLeft = byId("trail").scrollWidth;
  resize(Math.max(0.8, fitting()));
  canvas.scrollTo((canvas.scrollWidth - canvas.clientWidth) / 2, 0);
  reveal(canvas.querySelector(".box:not(.outside)"));
}

function describeView() {
  const [view, stage] = [data.views[place.view], data.views[trailOf(place.view)[1]]];
  const heading = [html("h2", {}, view.title), html("p", {}, place.view ? view.summary : "")];
  if (stage?.formulas) return [...heading, ...code(`Formulas of ${stage.title}`, stage.formulas)];
  const hint = html("p", {}, "Click a box to open it. A dashed box lies outside the drawing, and leads to its own.");
  return [...heading, hint, ...code("In brief", data.overview), ...links("Changes", data.tables.changes, changeLink)];
}

function describeItem(alike) {
  const item = data.items[place.item];
  return [
    html("h2", {}, item.title),
    html("p", {}, item.status === "same" ? item.name : `${item.name} (${item.status})`),
    ...code("Changes", item.changes.map((row) => data.tables.changes[row].Change)),
    ...code("Attributes and values", item.facts),
    ...links("Gradient", item.gradient ?? []),
    ...code("Formulas", item.formulas),
    ...links("Reads", item.reads),
    ...links("Read by", readers[place.item]),
    ...links("Also in this box", alike.filter((other) => other !== place.item)),
  ];
}

function select() {
  const boxes = data.views[place.view].boxes;
  const chosen = boxes.findIndex((box) => box.items?.includes(place.item));
  canvas.querySelectorAll(".box").forEach((box, index) => {
    if (box.classList.toggle("selected", index === chosen)) reveal(box);
  });
  byId("details").replaceChildren(...(chosen < 0 ? describeView() : describeItem(boxes[chosen].items)));
  byId("details").scrollTo(0, 0);
}

const columnsOf = (row) => Object.keys(row).filter((key) => key !== "status" && key !== "place" && row[key] !== null);
const textOf = (row) => columnsOf(row).map((column) => row[column]).join(" ");
const matches = (text) => text.toLowerCase().includes(place.q.trim().toLowerCase());

function search() {
  const found = ({ title, name, changes }) => matches(`${title} ${name}`) || changes.some((row) => matches(textOf(data.tables.changes[row])));
  const hits = place.q.trim() ? data.items.flatMap((item, number) => (found(item) ? [number] : [])) : [];
  const none = place.q.trim() && !hits.length ? [html("h3", {}, "Nothing matches.")] : [];
  byId("results").replaceChildren(...links(`${hits.length.toLocaleString("en")} found`, hits), ...none);
}

const collator = new Intl.Collator("en", { numeric: true });
const numberOf = (cell) => (cell === "inf" ? Number.MAX_VALUE : Number(cell));

function drawTable() {
  const columns = [...new Set(data.tables[place.tab].flatMap(columnsOf))];
  const rows = data.tables[place.tab].filter((row) => matches(textOf(row)));
  const [sign, key] = place.sort.startsWith("-") ? [-1, place.sort.slice(1)] : [1, place.sort];
  const compare = (a, b) => (a == null || b == null ? (a == null) - (b == null) : sign * (numberOf(a) - numberOf(b) || collator.compare(a, b)));
  if (columns.includes(key)) rows.sort((a, b) => compare(a[key], b[key]));
  const heading = (column) => {
    const button = html("button", {}, column);
    button.onclick = () => (location.hash = address({ ...place, sort: place.sort === column ? `-${column}` : column }));
    return html("th", column === key ? { "aria-sort": sign > 0 ? "ascending" : "descending" } : {}, button);
  };
  const cell = (row, text, index) => html("td", { class: text.length > 30 ? "long" : "" }, row.place && !index ? link(text, row.place) : text);
  const line = (row) => html("tr", { class: row.status ?? "" }, ...columns.map((column, index) => cell(row, (row[column] ?? "").toLocaleString("en"), index)));
  const [body, hadFocus] = [html("tbody", {}), document.activeElement.closest("th")];
  const table = html("table", {}, html("thead", {}, html("tr", {}, ...columns.map(heading))), body);
  byId("table").replaceChildren(table, shortened(body, rows, line, FIRST_ROWS), rows.length ? "" : html("h3", {}, "None."));
  if (hadFocus) table.querySelector("[aria-sort] button")?.focus();
}

function placeOf(hash) {
  const asked = Object.fromEntries(new URLSearchParams((hash || address(data.start)).slice(1)));
  const [item, view] = [parseInt(asked.item, 10), parseInt(asked.view, 10)];
  return {
    tab: tabs.includes(asked.tab) ? asked.tab : tabs[0],
    view: data.views[view] ? view : (data.items[item]?.view ?? 0),
    item: data.items[item] ? item : undefined,
    q: asked.q ?? "",
    sort: asked.sort ?? "",
  };
}

// Only what differs is drawn again, so that the focus, the zoom and opened lists stay.
function follow() {
  const [before, hadFocus] = [place, document.activeElement.closest("main a")];
  place = placeOf(location.hash);
  const moved = (...keys) => ["tab", ...keys].some((key) => place[key] !== before[key]);
  const isGraph = place.tab === "graph";
  byId("graph").hidden = !isGraph;
  byId("table").hidden = isGraph;
  document.querySelector("aside").hidden = !isGraph && (data.views.length || !data.overview.length);
  if (byId("search").value !== place.q) byId("search").value = place.q;
  tabs.forEach((tab, index) => filled(byId("tabs").children[index], { href: address({ ...place, tab, sort: "" }), "aria-current": tab === place.tab }, []));
  if (!isGraph) return drawTable();
  if (moved("q")) search();
  if (moved("view")) drawView();
  if (moved("view", "item")) select();
  if (hadFocus && !hadFocus.checkVisibility()) canvas.querySelector(".selected, #shapes:not(:has(.selected)) .box:not(.outside)").focus({ preventScroll: true });
}

let dragged = 0;
canvas.onpointerdown = () => (dragged = 0);
canvas.ondragstart = () => false;
canvas.onpointermove = (event) => {
  if (event.pointerType !== "mouse" || event.buttons !== 1) return;
  dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
  canvas.scrollBy(-event.movementX, -event.movementY);
};
// A link keeps the search, and the end of a drag is no click.
document.querySelector("main").onclick = (event) => {
  const target = event.target.closest("a")?.getAttribute("href");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (dragged < 5 || !event.detail || !canvas.contains(event.target)) location.hash = address({ ...placeOf(target), q: place.q });
};
// A search is one step of the history, however many keys it takes.
byId("search").oninput = ({ target }) => {
  history[place.q && target.value ? "replaceState" : "pushState"](null, "", address({ ...place, q: target.value }));
  follow();
};
byId("smaller").onclick = () => resize(Math.max(fitting() / 2, zoom / 1.25));
byId("larger").onclick = () => resize(zoom * 1.25);
byId("fit").onclick = () => resize(fitting());
document.title = byId("title").textContent = data.title;
byId("verdict").textContent = data.verdict;
filled(byId("notes"), {}, data.notes.map((note) => html("p", {}, note)));
filled(byId("tabs"), {}, tabs.map((tab) => link(tab, { tab })));
filled(byId("details"), {}, code("In brief", data.overview));
window.onhashchange = follow;
follow();
