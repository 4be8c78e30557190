// Building the page. Strings only ever become text nodes, so nobody's name can become markup.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  return show(node, children);
}

const maker = (create) => (selector, ...rest) => {
  const [tag, ...classes] = selector.split(".");
  const node = create(tag || "div");
  node.classList.add(...classes.filter(Boolean));
  return filled(node, rest[0]?.constructor === Object ? rest.shift() : {}, rest);
};

export const h = maker((tag) => document.createElement(tag));
export const s = maker((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));

export function show(node, ...children) {
  const content = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (child || child === 0) content.append(child);
  node.replaceChildren(content);
  return node;
}

/** Redraws only when `key` changes, so that a selection or a click under way survives a poll. */
export function showIfChanged(node, key, draw) {
  const text = JSON.stringify(key);
  if (node.shownFor !== text) show(node, draw());
  node.shownFor = text;
}

export const card = (title, tools, ...body) =>
  h("section.card", h("header", h("h2", title), tools), body);
export const empty = (...text) => h("p.empty", text);
export const soft = (...text) => h("p.soft", text);
export const pill = (text, tone = "") => h(`span.pill.${tone}`, text);

/** A null `value` is unknown, which must not look like nought. */
export const tile = (title, value, detail, tone = "") =>
  h(`section.card.tile.${value == null ? "unknown" : tone}`,
    h("h3", title), h("strong", value ?? "Unknown"), soft(detail));

export function table(heads, rows, otherwise = "None yet.") {
  if (!rows.length) return empty(otherwise);
  const line = (tag) => (cells) => h("tr", cells.map((cell, index) => h(tag, { "data-label": typeof heads[index] === "string" && heads[index] }, [cell])));
  return h(".scroll", h("table", h("thead", line("th")(heads)), h("tbody", rows.map(line("td")))));
}

export const swatch = (colour) => h("i.swatch", { style: { background: colour } });
export const key = (...entries) => h(".key", entries.filter(Boolean).map((entry) => h("span", entry)));

let patterns = 0;
/** Hatching for what is unknown: the definition, and the fill that refers to it. */
export function hatching() {
  const id = `hatch-${patterns++}`;
  const slant = { patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" };
  return [s("pattern", { id, width: 7, height: 7, ...slant }, s("path.hatch", { d: "M1 0v7" })), `url(#${id})`];
}

export function onWidth(node, draw) {
  let last;
  new ResizeObserver(() => {
    const size = `${node.clientWidth}`;
    if (size !== last && node.clientWidth) requestAnimationFrame(draw);
    last = size;
  }).observe(node);
}

let toastTimer;
export function toast(text) {
  const node = show(document.getElementById("toast"), text);
  node.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (node.hidden = true), 6000);
}
