// A view of the floor in layers. Layers are given in metres and drawn again at each zoom.
import { h, onWidth, s, show } from "./dom.js";
import { button } from "./forms.js";

const LAYERS = ["picture", "map", "unwatched", "views", "shapes", "routes", "points", "labels", "draft", "scale"];
const MARGIN = 12, DRAG = 5; // pixels

/** At least `smallest` metres each way. */
export function boundsOf(places, smallest = 3) {
  if (!places.length) return [0, 0, 20, 12];
  const [xs, ys] = [0, 1].map((axis) => places.map((place) => place[axis]));
  const least = (values) => values.reduce((a, b) => Math.min(a, b)), most = (values) => values.reduce((a, b) => Math.max(a, b));
  const [padX, padY] = [xs, ys].map((values) => Math.max(0, smallest - most(values) + least(values)) / 2);
  return [least(xs) - padX, least(ys) - padY, most(xs) + padX, most(ys) + padY];
}

export class Plan {
  #groups = Object.fromEntries(LAYERS.map((name) => [name, s("g", { "data-layer": name })]));
  #layers = {};
  #zoom = 1;
  #middle;
  scale = 0; // Pixels a metre.
  onClick;

  constructor(bounds, { zooms = false, tall = false, label = "Floor plan" } = {}) {
    this.svg = s("svg", { role: "img", "aria-label": label }, Object.values(this.#groups));
    const zoom = (factor) => () => this.#zoomTo(this.#zoom * factor);
    const tools = zooms && h(".row.zoom", button("+", zoom(1.6)), button("−", zoom(1 / 1.6)));
    this.node = h(`.plan.${tall ? "tall" : ""}`, this.svg, tools);
    if (zooms) this.#listen();
    if (zooms) this.#layers.scale = () => this.#scaleBar();
    this.fit(bounds);
    onWidth(this.node, () => this.#redraw());
  }

  fit(bounds) {
    if (`${bounds}` === `${this.bounds}`) return;
    const [left, bottom, right, top] = (this.bounds = bounds);
    this.node.style.aspectRatio = Math.min(Math.max((right - left) / (top - bottom), 0.8), 3);
    this.#zoomTo(this.#zoom);
  }

  /** `draw` is given this plan, and returns the layer's nodes. */
  layer(name, draw) {
    this.#layers[name] = draw;
    if (this.scale) show(this.#groups[name], draw?.(this));
    return this;
  }

  at([x, y]) {
    return [this.width / 2 + (x - this.#middle[0]) * this.scale, this.height / 2 - (y - this.#middle[1]) * this.scale];
  }

  placeOf({ clientX, clientY }) {
    const { left, top } = this.svg.getBoundingClientRect();
    const [x, y] = [clientX - left - this.width / 2, this.height / 2 - clientY + top];
    return [this.#middle[0] + x / this.scale, this.#middle[1] + y / this.scale];
  }

  path(places, closed = true) {
    return `M${places.map((place) => this.at(place).map((pixel) => pixel.toFixed(1))).join("L")}${closed ? "z" : ""}`;
  }

  box([left, bottom, right, top]) {
    const [x, y] = this.at([left, top]);
    return { x, y, width: (right - left) * this.scale, height: (top - bottom) * this.scale };
  }

  text(place, text, below = 4) {
    const [x, y] = this.at(place);
    return s("text", { x, y: y + below }, text);
  }

  #zoomTo(zoom) {
    const [left, bottom, right, top] = this.bounds;
    this.#zoom = Math.min(Math.max(zoom, 0.39), 64);
    if (this.#zoom < 1.01) this.#middle = [(left + right) / 2, (bottom + top) / 2];
    this.node.classList.toggle("zoomed", this.#zoom > 1.01);
    this.#redraw();
  }

  #redraw() {
    const [left, bottom, right, top] = this.bounds;
    [this.width, this.height] = [this.node.clientWidth, this.node.clientHeight];
    if (!this.width) return;
    this.scale = this.#zoom * Math.min((this.width - 2 * MARGIN) / (right - left), (this.height - 2 * MARGIN) / (top - bottom));
    for (const [name, draw] of Object.entries(this.#layers)) this.layer(name, draw);
  }

  #listen() {
    let pressed;
    this.svg.onpointerdown = (event) => (pressed = { x: event.clientX, y: event.clientY, middle: this.#middle });
    this.svg.addEventListener("pointermove", (event) => {
      if (!pressed || !event.buttons || this.#zoom < 1.01) return;
      const [dx, dy] = [event.clientX - pressed.x, event.clientY - pressed.y];
      if (!(pressed.isDrag ||= Math.hypot(dx, dy) > DRAG)) return;
      this.#middle = [pressed.middle[0] - dx / this.scale, pressed.middle[1] + dy / this.scale];
      this.#redraw();
    });
    this.svg.onclick = (event) => pressed?.isDrag || this.onClick?.(this.placeOf(event));
  }

  #scaleBar() {
    const metres = [0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500].find((length) => length * this.scale > 40) ?? 1000;
    const length = metres * this.scale, y = this.height - 8;
    return [s("path.scale", { d: `M10 ${y - 4}v4h${length}v-4` }), s("text", { x: 10 + length / 2, y: y - 5 }, `${metres} m`)];
  }
}
