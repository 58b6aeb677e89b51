// Draws the graph: a row for each kernel, copy or folded module, and a column for each device.
"use strict";
const ROW = 24, COLUMN = 92, NODE = 22;
const byId = id => document.getElementById(id);
const { columns, tree } = JSON.parse(byId("data").textContent);
const events = [], folds = [];
let chosen = null, found = new Set(), edgesAt = new Map();

function index(item, parent) {
  Object.assign(item, { parent, depth: parent ? parent.depth + 1 : -1, first: events.length });
  if (item.children) {
    item.startsOpen = item.open;
    folds.push(item);
    item.children.forEach(child => index(child, item));
  } else {
    events.push(item);
  }
  item.end = events.length;
}

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function shape(tag, attributes) {
  const node = document.createElementNS(byId("edges").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return byId("edges").appendChild(node);
}

function bytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), units.length - 1);
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

const counted = (count, one, many = one + "s") => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const within = item => events.slice(item.first, item.end);
const ofKind = (item, kind) => within(item).filter(event => event.kind === kind);
const visible = fold => fold.children.flatMap(item => (item.open ? [item, ...visible(item)] : [item]));
const route = copy => `${columns[copy.origin][0]} → ${columns[copy.column][0]}`;

function addRow(item) {
  const row = item.row = add(byId("rows"), "div", `row ${item.kind ?? "fold"}`);
  const isCopy = item.kind === "copy";
  const label = add(row, "span", "", isCopy ? `copy ${bytes(item.bytes)}, ${route(item)}` : item.label);
  if (item.owner) label.prepend(add(label, "strong", "", item.owner));
  label.style.paddingLeft = `${item.depth * 14}px`;
  const facts = add(row, "span", "", isCopy ? item.reason : item.result);
  if (item.children) {
    const kernels = ofKind(item, "kernel"), copies = ofKind(item, "copy");
    const ops = kernels.reduce((sum, kernel) => sum + kernel.ops.length, 0);
    facts.textContent = `${counted(ops, "op")} in ${counted(kernels.length, "kernel")}`;
    if (copies.length && !item.open) {
      const moved = bytes(copies.reduce((sum, copy) => sum + copy.bytes, 0));
      facts.append(", ");
      add(facts, "b", "", `${counted(copies.length, "copy", "copies")} (${moved})`);
    }
    row.setAttribute("role", "button");
    row.setAttribute("aria-expanded", item.open);
  }
  add(row, "code", "", item.source?.split("/").pop());
  row.classList.toggle("chosen", item === chosen);
  row.classList.toggle("found", found.has(item));
  row.tabIndex = 0;
  onActivate(row, () => {
    if (item.children) item.open = !item.open;
    choose(item);
  });
  row.onmouseenter = () => light(item, true);
  row.onmouseleave = () => light(item, item === chosen);
}

function onActivate(element, action) {
  element.onclick = action;
  element.onkeydown = key => {
    if (key.key !== "Enter" && key.key !== " ") return;
    key.preventDefault();
    action();
  };
}

function light(item, isLit) {
  edgesAt.get(item)?.forEach(edge => edge.classList.toggle("lit", isLit));
}

const xOf = column => column * COLUMN + NODE;

// An edge that passes other nodes of its column bows out, the further the more of them there are.
function pathOf(from, fromColumn, to, toColumn, passed) {
  const [x1, y1, x2, y2] = [xOf(fromColumn), from.y, xOf(toColumn), to.y];
  const bow = passed ? Math.min(12 + 7 * Math.log2(passed), COLUMN / 2) : 0, turn = Math.min((y2 - y1) / 2, ROW);
  if (y1 === y2) return `M${x1} ${y1}Q${(x1 + x2) / 2} ${y1 + (x1 < x2 ? -10 : 10)} ${x2} ${y2}`;
  if (!passed && x1 === x2) return `M${x1} ${y1}V${y2}`;
  const leave = passed ? `Q${x1 + bow} ${y1} ${x1 + bow} ${y1 + turn}` : "";
  const arrive = `V${y2 - turn}Q${x1 + bow} ${y2} ${x1 === x2 ? x2 : x1 + bow + Math.sign(x2 - x1) * 16} ${y2}`;
  return `M${x1} ${y1}${leave}${arrive}H${x2}`;
}

function drawEdges(shown, rowOf) {
  const counts = columns.map(() => 0), drawn = new Set();
  for (const item of shown) {
    item.above = [...counts];
    item.columns.forEach(column => counts[column]++);
  }
  edgesAt = new Map(shown.map(item => [item, []]));
  events.forEach((event, number) => {
    const to = rowOf[number], ends = event.inputs.map(input => [rowOf[input], events[input].column]);
    const isWeight = event.kind === "copy" && !ends.length;
    if (isWeight) ends.push([to, event.origin]);
    for (const [from, column] of ends) {
      const key = [from.y, column, to.y, event.column].join();
      if (drawn.has(key) || (from === to && column === event.column)) continue;
      drawn.add(key);
      const passed = Math.max(to.above[column] - from.above[column] - 1, 0);
      const d = pathOf(from, column, to, event.column, passed);
      const edge = shape("path", { d, class: column === event.column ? columns[column][1] : "crossing" });
      if (isWeight) shape("rect", { x: xOf(column) - 5, y: to.y - 5, width: 10, height: 10, class: columns[column][1] });
      edgesAt.get(from).push(edge);
      edgesAt.get(to).push(edge);
    }
  });
}

function drawNode(item, column) {
  const kind = item.kind ?? "fold", x = xOf(column);
  const [width, height] = kind === "fold" ? [26, 14] : [11, 11];
  const box = { x: x - width / 2, y: item.y - height / 2, width, height, class: `${kind} ${columns[column][1]}` };
  const corners = kind === "copy" ? { transform: `rotate(45 ${x} ${item.y})` } : { rx: kind === "fold" ? 4 : 6 };
  shape("rect", { ...box, ...corners });
}

function draw() {
  const scrolled = byId("graph").scrollTop;
  byId("rows").replaceChildren();
  byId("edges").replaceChildren();
  const items = visible(tree), shown = items.filter(item => !item.open), rowOf = new Array(events.length);
  items.forEach((item, position) => {
    item.y = (position + 0.5) * ROW;
    addRow(item);
  });
  for (const item of shown) {
    rowOf.fill(item, item.first, item.end);
    item.columns = new Set(within(item).map(event => event.column));
  }
  drawEdges(shown, rowOf);
  shown.forEach(item => item.columns.forEach(column => drawNode(item, column)));
  light(chosen, true);
  byId("detail").textContent = describe(chosen);
  byId("graph").scrollTop = scrolled;
}

function describe(item) {
  if (!item) return "Time runs downwards. Click a module to unfold it, or any other row for its details.";
  if (item.children) return item.module || item.label;
  const device = columns[item.column][0];
  const what = item.kind === "copy" ? `${item.bytes.toLocaleString("en")} bytes, ${route(item)}: ${item.reason}`
    : item.kind === "kernel" ? `${item.kernel} on ${device}: ${item.ops.join(", ")} → ${item.result}`
    : `${item.label} on ${device}: ${item.result}`;
  return `${what}\n${[item.module, item.source].filter(Boolean).join(" at ")}`;
}

function reveal(items) {
  for (const item of items) for (let fold = item.parent; fold; fold = fold.parent) fold.open = true;
}

function choose(item) {
  chosen = item;
  reveal([item]);
  draw();
  item.row.focus();
}

function reset() {
  folds.forEach(fold => (fold.open = fold.startsOpen));
  chosen = null;
  found = new Set();
}

function search() {
  reset();
  const wanted = byId("search").value.trim().toLowerCase();
  const matches = item => item && [item.label, item.module, item.source].some(t => t?.toLowerCase().includes(wanted));
  // A module that matches stands for all that is in it.
  if (wanted) found = new Set([...folds, ...events].filter(item => matches(item) && !matches(item.parent)));
  reveal(found);
  draw();
  byId("rows").querySelector(".found")?.scrollIntoView({ block: "nearest" });
  if (wanted) byId("detail").textContent = counted(found.size, "match", "matches");
}

index(tree, null);
for (const [name, size] of Object.entries({ row: ROW, column: COLUMN, node: NODE, columns: columns.length * COLUMN })) {
  byId("graph").style.setProperty(`--${name}`, `${size}px`);
}
for (const [name, colour] of columns) add(byId("columns"), "span", `chip ${colour}`, name);
for (const row of document.querySelectorAll("[data-event]")) onActivate(row, () => choose(events[row.dataset.event]));
byId("search").oninput = search;
byId("show-copies").onclick = () => { reveal(ofKind(tree, "copy")); draw(); };
byId("unfold").onclick = () => { reveal(events); draw(); };
byId("reset").onclick = () => { byId("search").value = ""; search(); };
draw();
