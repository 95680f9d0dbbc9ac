"use strict";
// Words, elements and charts, and a redraw that leaves the reader's selection and focus alone.
// Everything from the router goes in as text nodes, never as markup: clients choose some of it.

const CHART_SECONDS = 300;

const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const percent = (ratio) => (ratio === null ? "–" : `${Math.round(ratio * 100)}%`);
const share = (part, whole) => (whole > 0 ? part / whole : null);
const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 120e3) return `${(ms / 1000).toFixed(ms < 10e3 ? 1 : 0)} s`;
  return ms < 7200e3 ? `${(ms / 60e3).toFixed(1)} min` : `${(ms / 3600e3).toFixed(1)} h`;
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child !== null && child !== undefined));
  return made;
}

const small = (text, className = "") => (text ? element("small", className, text) : null);
const spaced = (word) => word?.replaceAll("_", " ");

/** Text that a click selects whole. So does the keyboard, if it is `reachable`. */
function copyable(text, reachable = true) {
  const made = element("span", "copyable", text);
  if (reachable) made.tabIndex = 0;
  return made;
}

/** A redraw keeps an element with a key, wherever in its list it has moved to. */
function keyed(key, made) {
  made.dataset.key = key;
  return made;
}

/** Asking for the selection lays the page out, so that is done once for all that a poll redraws. */
let selected = null;

function noteSelection() {
  selected = getSelection().isCollapsed ? null : getSelection().getRangeAt(0);
}

const isSelected = (node) => selected?.intersectsNode(node);
const isInUse = (node) => node.contains(document.activeElement) || isSelected(node);

/** Makes `parent` hold the like of `wanted`, by changing the nodes that it has. */
function redraw(parent, wanted) {
  const keyOf = (node, index) => `${node.nodeName} ${node.dataset?.key ?? `#${index}`}`;
  const spare = Map.groupBy(parent.childNodes, keyOf);
  const nodes = wanted.map((node, index) => {
    const old = spare.get(keyOf(node, index))?.shift();
    return old ? update(old, node) : node;
  });
  // A row that is being copied from outstays its place in the list.
  [...spare.values()].flat().filter((old) => !(old.dataset?.key && isSelected(old))).forEach((old) => old.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    // Moving a node would take the selection and the focus from it, so the others move around it.
    if (node === next || (node.isConnected && isInUse(node))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(old, wanted) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== wanted.data && !isSelected(old)) old.data = wanted.data;
    return old;
  }
  old.getAttributeNames().filter((key) => !wanted.hasAttribute(key)).forEach((key) => old.removeAttribute(key));
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  redraw(old, [...wanted.childNodes]);
  return old;
}

/** A line that ends at the right edge. `limit` is marked, and is always within the scale. */
function chart(values, step, { least = 1, limit = null } = {}) {
  const svgElement = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([key, value]) => made.setAttribute(key, value));
    return made;
  };
  const top = Math.max(least, ...values);
  const x = (index) => CHART_SECONDS - (values.length - 1 - index) * step;
  const y = (value) => (1 - value / top) * 100;
  const point = (value, index) => {
    if (value === null || x(index) < 0) return "";
    const follows = index > 0 && values[index - 1] !== null && x(index - 1) >= 0;
    return `${follows ? "L" : "M"}${x(index)} ${y(value)}h0`;
  };
  const level = (value, kind) => svgElement("path", { d: `M0 ${y(value)}H${CHART_SECONDS}`, class: kind });
  const svg = svgElement("svg", { viewBox: `0 0 ${CHART_SECONDS} 100`, preserveAspectRatio: "none", "aria-hidden": true });
  svg.append(level(0, "axis"), svgElement("path", { d: values.map(point).join("") }));
  if (limit !== null) svg.append(level(limit, "limit"));
  return svg;
}

/** `columns` gives, for each heading, what a row's cell holds. */
function fill(table, columns, rows, keyOf, whenEmpty) {
  const cell = (row) => ([heading, content]) => {
    const made = element("td", "", ...[content(row)].flat());
    made.dataset.heading = heading;
    return made;
  };
  const headings = Object.keys(columns).map((heading) => element("th", "", heading));
  const body = rows.map((row) => keyed(keyOf(row), element("tr", "", ...Object.entries(columns).map(cell(row)))));
  if (rows.length === 0) body.push(element("tr", "", element("td", "empty", whenEmpty)));
  redraw(table, [element("thead", "", rows.length > 0 ? element("tr", "", ...headings) : null), element("tbody", "", ...body)]);
}
