"use strict";

// Places are in the picture's pixels, and boxes are [x0, y0, x1, y1]. Names reach the page only as text.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const [width, height] = data.size;
const stage = byId("stage");
const MIN_DRAG = 4; // Screen pixels. A shorter drag is a click.
const HANDLES = { nw: [0, 0], n: [0.5, 0], ne: [1, 0], e: [1, 0.5], se: [1, 1], s: [0.5, 1], sw: [0, 1], w: [0, 0.5] };
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

// The layers that the model made. Moving or hiding one is only for looking, and is never saved.
const layers = data.layers.map((layer, index) => (
  { ...layer, image: byId("layers").children[index], shown: true, offset: [0, 0] }
));
// What boxes.json will hold, bottom first. `id` is the index of an entry's layer; a new box has no layer.
let entries = data.layers.map(({ given }, id) => ({ id, box: given.box, name: given.name, kind: given.kind ?? "" }));
let nextId = entries.length;
let selected = null;
let saved = boxesText();
const earlierStates = [];
const rows = new Map();

const layerOf = (entry) => layers[entry.id];
const entryWith = (id) => entries.find((entry) => entry.id === id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const shifted = (box, step) => box.map((value, side) => value + step[side % 2]);
const contains = ([x0, y0, x1, y1], [x, y]) => x0 <= x && x < x1 && y0 <= y && y < y1;
const area = ([x0, y0, x1, y1]) => (x1 - x0) * (y1 - y0);
const editsBoxes = () => document.body.dataset.mode === "boxes";
const automaticName = (entry) => (layerOf(entry) && !layerOf(entry).given.name ? layerOf(entry).name : "Unnamed");

// Editing and saving

function boxesText() {
  const lines = entries.map(({ box, name, kind }) => "  " + JSON.stringify(kind ? { box, name, kind } : { box, name }));
  return `[\n${lines.join(",\n")}\n]\n`;
}

function remember() {
  earlierStates.push(structuredClone(entries));
}

function edit(change) {
  remember();
  change();
  render();
}

function undo() {
  entries = earlierStates.pop() ?? entries;
  render();
}

function remove(id) {
  edit(() => (entries = entries.filter((entry) => entry.id !== id)));
}

function moveTo(id, index) {
  edit(() => entries.splice(index, 0, ...entries.splice(entries.indexOf(entryWith(id)), 1)));
}

function save() {
  saved = boxesText();
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([saved], { type: "application/json" }));
  link.download = "boxes.json";
  link.click();
  render();
  byId("status").textContent =
    "Put the downloaded boxes.json in this result's folder and repeat the command, or pass it as --boxes.";
}

// Drawing

function place(element, [x0, y0, x1, y1]) {
  const [left, top] = [`${(100 * x0) / width}%`, `${(100 * y0) / height}%`];
  const size = { width: `${(100 * (x1 - x0)) / width}%`, height: `${(100 * (y1 - y0)) / height}%` };
  Object.assign(element.style, { left, top, ...size });
}

function renderZoom() {
  const desk = byId("desk");
  const fit = Math.min((desk.offsetWidth - 50) / width, (desk.offsetHeight - 50) / height);
  const zoom = byId("zoom").value === "fit" ? fit : Number(byId("zoom").value);
  Object.assign(stage.style, { width: `${width * zoom}px`, height: `${height * zoom}px` });
  stage.classList.toggle("enlarged", zoom >= 2);
}

function renderLayers() {
  layers.forEach((layer, id) => {
    const index = entries.indexOf(entryWith(id));
    layer.image.hidden = index < 0 || !layer.shown;
    layer.image.style.zIndex = index;
    layer.image.classList.toggle("selected", id === selected);
    place(layer.image, shifted(layer.place, layer.offset));
  });
  byId("background").hidden = !byId("show-background").checked;
  Object.assign(stage.dataset, { view: byId("view").value, backdrop: byId("backdrop").value });
}

function boxElement(entry) {
  const element = document.createElement("div");
  element.className = "box";
  element.classList.toggle("doubtful", Boolean(layerOf(entry)?.doubt));
  element.classList.toggle("selected", entry.id === selected);
  element.appendChild(document.createElement("span")).textContent = entry.name || automaticName(entry);
  place(element, entry.box);
  for (const [side, [x, y]] of entry.id === selected ? Object.entries(HANDLES) : []) {
    const handle = element.appendChild(document.createElement("div"));
    handle.className = "handle";
    handle.dataset.side = side;
    Object.assign(handle.style, { left: `${100 * x}%`, top: `${100 * y}%`, cursor: `${side}-resize` });
  }
  return element;
}

function renderStage() {
  renderLayers();
  byId("boxes").replaceChildren(...entries.map(boxElement));
}

function drawThumbnail(canvas, entry) {
  const image = layerOf(entry)?.image ?? byId("flat");
  const [x0, y0, x1, y1] = layerOf(entry) ? [0, 0, image.naturalWidth, image.naturalHeight] : entry.box;
  const side = canvas.width;
  const [across, down] = [x1 - x0, y1 - y0].map((length) => (length * side) / Math.max(x1 - x0, y1 - y0));
  const context = canvas.getContext("2d");
  context.clearRect(0, 0, side, side);
  context.imageSmoothingQuality = "high";
  context.drawImage(image, x0, y0, x1 - x0, y1 - y0, (side - across) / 2, (side - down) / 2, across, down);
}

function newRow(id) {
  const row = byId("row").content.firstElementChild.cloneNode(true);
  const on = (selector, type, action) => row.querySelector(selector).addEventListener(type, action);
  const index = () => entries.indexOf(entryWith(id));
  const found = layers[id]?.given.kind ? "" : layers[id]?.kind;
  const kinds = data.kinds.map((kind) => new Option(kind));
  row.querySelector(".kind").append(new Option(found ? `${found} (auto)` : "auto", ""), ...kinds);
  row.querySelector(".doubt").textContent = layers[id]?.doubt ? `Check: ${layers[id].doubt}` : "";
  row.querySelector(".shown").disabled = !layers[id];
  on(".shown", "change", (event) => {
    layers[id].shown = event.target.checked;
    render();
  });
  on(".name", "change", (event) => edit(() => (entryWith(id).name = event.target.value.trim())));
  on(".kind", "change", (event) => edit(() => (entryWith(id).kind = event.target.value)));
  on(".raise", "click", () => moveTo(id, index() + 1));
  on(".lower", "click", () => moveTo(id, index() - 1));
  on(".delete", "click", () => remove(id));
  on(".thumbnail", "dblclick", () => showAlone(id));
  on(".thumbnail", "pointerdown", (event) => dragRow(id, event));
  row.addEventListener("pointerdown", () => select(id));
  row.addEventListener("focusin", () => select(id));
  return row;
}

function renderList() {
  const list = byId("list");
  const wanted = entries.map((entry, index) => {
    if (!rows.has(entry.id)) rows.set(entry.id, newRow(entry.id));
    const row = rows.get(entry.id);
    row.classList.toggle("selected", entry.id === selected);
    Object.assign(row.querySelector(".name"), { value: entry.name, placeholder: automaticName(entry) });
    row.querySelector(".kind").value = entry.kind;
    row.querySelector(".shown").checked = Boolean(layerOf(entry)?.shown);
    row.querySelector(".raise").disabled = index === entries.length - 1;
    row.querySelector(".lower").disabled = index === 0;
    if (!row.isConnected || !layerOf(entry)) drawThumbnail(row.querySelector(".thumbnail"), entry);
    return row;
  }).reverse();
  // Rows are put in again only when their order changes, since that takes the focus from them.
  if (wanted.length !== list.children.length || wanted.some((row, index) => row !== list.children[index])) {
    list.replaceChildren(...wanted);
  }
}

function render() {
  renderStage();
  renderList();
  const doubtful = entries.filter((entry) => layerOf(entry)?.doubt).length;
  byId("doubts").hidden = !doubtful;
  byId("doubts").textContent = `${doubtful} of ${entries.length} layers may be wrong.`;
  byId("undo").disabled = !earlierStates.length;
  byId("status").textContent = boxesText() === saved ? "" : "The boxes have changes that are not saved.";
}

function select(id) {
  selected = id;
  rows.forEach((row, rowId) => row.classList.toggle("selected", rowId === id));
  rows.get(id)?.scrollIntoView({ block: "nearest" });
  renderStage();
}

function showAlone(id) {
  const isAlone = !byId("show-background").checked && layers.every((layer, other) => layer.shown === (other === id));
  layers.forEach((layer, other) => (layer.shown = isAlone || other === id));
  byId("show-background").checked = isAlone;
  render();
}

function putLayersBack() {
  layers.forEach((layer) => Object.assign(layer, { shown: true, offset: [0, 0] }));
  byId("show-background").checked = true;
  render();
}

function setMode(mode) {
  document.body.dataset.mode = mode;
  for (const name of ["layers", "boxes"]) byId(`mode-${name}`).setAttribute("aria-pressed", name === mode);
}

// The mouse and the keys. Each kind of drag returns what to do as the pointer moves from its start to a point.

function pointOf(event) {
  const frame = stage.getBoundingClientRect();
  return [((event.clientX - frame.left) * width) / frame.width, ((event.clientY - frame.top) * height) / frame.height];
}

/** Return whether a layer has pixels at a point or close to it, so that thin letters are easy to pick up. */
function isHit(layer, point) {
  const box = shifted(layer.place, layer.offset);
  if (!layer.shown || !contains(box, point)) return false;
  const reach = Math.ceil((MIN_DRAG * width) / stage.offsetWidth);
  const side = 2 * reach + 1;
  const context = new OffscreenCanvas(side, side).getContext("2d", { willReadFrequently: true });
  context.drawImage(layer.image, box[0] - Math.floor(point[0]) + reach, box[1] - Math.floor(point[1]) + reach);
  return context.getImageData(0, 0, side, side).data.some((value, index) => index % 4 === 3 && value > 24);
}

function dragLayer(start) {
  const entry = entries.findLast((candidate) => layerOf(candidate) && isHit(layerOf(candidate), start));
  select(entry?.id ?? null);
  if (!entry) return () => {};
  const offset = layerOf(entry).offset;
  return (point) => (layerOf(entry).offset = offset.map((value, axis) => value + Math.round(point[axis] - start[axis])));
}

/** Return the box moved by a step, as far as it can go without leaving the picture. */
function movedBox(box, step) {
  const limited = (length, axis) => clamp(length, Math.min(-box[axis], 0), Math.max(data.size[axis] - box[axis + 2], 0));
  return shifted(box, step.map(Math.round).map(limited));
}

/** Return the box between two corners, on the picture and at least one pixel wide and high. */
function boxBetween(first, second) {
  const low = data.size.map((side, axis) => clamp(Math.round(Math.min(first[axis], second[axis])), 0, side - 1));
  const high = data.size.map((side, axis) => clamp(Math.round(Math.max(first[axis], second[axis])), low[axis] + 1, side));
  return [...low, ...high];
}

function dragBox(start, side, addsBox) {
  remember();
  let entry = entryWith(selected);
  if (side) {
    const [x0, y0, x1, y1] = entry.box;
    const edge = (letter, value, moved) => (side.includes(letter) ? moved : value);
    return ([x, y]) => (entry.box = boxBetween([edge("w", x0, x), edge("n", y0, y)], [edge("e", x1, x), edge("s", y1, y)]));
  }
  if (entry && contains(entry.box, start) && !addsBox) {
    const box = entry.box;
    return (point) => (entry.box = movedBox(box, [point[0] - start[0], point[1] - start[1]]));
  }
  entry = { id: nextId++, box: boxBetween(start, start), name: "", kind: "" };
  entries.push(entry);
  selected = entry.id;
  return (point) => (entry.box = boxBetween(start, point));
}

/** Select the smallest box at a point, since a larger one can be picked somewhere else. */
function selectBoxAt(point) {
  const under = entries.filter((entry) => contains(entry.box, point));
  select(under.sort((a, b) => area(a.box) - area(b.box))[0]?.id ?? null);
}

function onPointerDown(down) {
  if (down.button !== 0) return;
  const start = pointOf(down);
  const side = down.target.dataset.side;
  document.activeElement.blur(); // A name that is being typed is stored first.
  let drag = editsBoxes() ? null : dragLayer(start);
  stage.setPointerCapture(down.pointerId);
  stage.onpointermove = (move) => {
    if (!drag && !side && Math.hypot(move.clientX - down.clientX, move.clientY - down.clientY) < MIN_DRAG) return;
    drag ??= dragBox(start, side, down.shiftKey);
    drag(pointOf(move));
    renderStage();
  };
  stage.onpointerup = stage.onpointercancel = () => {
    stage.onpointermove = stage.onpointerup = stage.onpointercancel = null;
    if (!drag && !side) selectBoxAt(start);
    render();
  };
}

/** Let a row be dragged by its thumbnail onto the row whose place it is to take. */
function dragRow(id, down) {
  const grip = down.target;
  const idAt = ({ clientY }) => entries.map((entry) => entry.id).find((other) => {
    const { top, bottom } = rows.get(other).getBoundingClientRect();
    return other !== id && top <= clientY && clientY < bottom;
  });
  const mark = (target) => rows.forEach((row, other) => row.classList.toggle("target", other === target));
  grip.setPointerCapture(down.pointerId);
  grip.onpointermove = (move) => mark(idAt(move));
  grip.onpointerup = grip.onpointercancel = (up) => {
    grip.onpointermove = grip.onpointerup = grip.onpointercancel = null;
    mark(null);
    if (up.type === "pointerup" && idAt(up) !== undefined) moveTo(id, entries.indexOf(entryWith(idAt(up))));
  };
}

function onKey(event) {
  if (event.target.matches("input[type=text], select")) return;
  const entry = entryWith(selected);
  if ((event.ctrlKey || event.metaKey) && event.key === "z") undo();
  else if (event.key === "Escape") select(null);
  else if (entry && editsBoxes() && ["Delete", "Backspace"].includes(event.key)) remove(selected);
  else if (entry && editsBoxes() && event.key in ARROWS) {
    const step = ARROWS[event.key].map((value) => value * (event.shiftKey ? 10 : 1));
    edit(() => (entry.box = movedBox(entry.box, step)));
  } else return;
  event.preventDefault();
}

stage.addEventListener("pointerdown", onPointerDown);
document.addEventListener("keydown", onKey);
byId("mode-layers").addEventListener("click", () => setMode("layers"));
byId("mode-boxes").addEventListener("click", () => setMode("boxes"));
byId("reset").addEventListener("click", putLayersBack);
byId("undo").addEventListener("click", undo);
byId("save").addEventListener("click", save);
byId("zoom").addEventListener("change", renderZoom);
for (const id of ["view", "backdrop", "show-background"]) byId(id).addEventListener("change", renderLayers);
window.addEventListener("beforeunload", (event) => boxesText() !== saved && event.preventDefault());
window.addEventListener("load", render); // The thumbnails need the pictures.
new ResizeObserver(renderZoom).observe(byId("desk"));
renderZoom();
renderStage();
