// Asking for places by clicks on the plan.
import { h, s, show } from "../dom.js";
import { button } from "../forms.js";

const CLOSE = 10; // Pixels from an outline's first corner at which a click ends it.
const RESTING = "Blue is what each camera sees. Zoom in to be exact, and then drag to move about.";

const rounded = (value) => Math.round(100 * value) / 100;

export class Pen {
  prompt = h(".row.prompt", h("span", RESTING));
  isDrawing = false;
  cancel = () => {};

  constructor(plan) {
    this.plan = plan;
    document.addEventListener("keydown", ({ key }) => key === "Escape" && this.cancel());
  }

  /**
   * Resolves to `count` places, or to the corners of an outline if there is no count, or to null.
   * `snap` moves each place, and `preview` draws more from those so far.
   */
  pick(text, { count, snap = (place) => place, preview } = {}) {
    this.cancel();
    const { plan } = this, places = [];
    const drawWith = (...more) => plan.layer("draft", () => {
      const all = [...places, ...more];
      return [preview?.(all), all.length > 0 && s("path.draft", { d: plan.path(all, !count) }),
        all.map((place) => plan.at(place)).map(([cx, cy]) => s("circle.camera", { cx, cy, r: 4 }))];
    });
    return new Promise((resolve) => {
      const end = (result) => {
        [this.isDrawing, this.cancel, plan.onClick, plan.svg.onmousemove] = [false, () => {}, null, null];
        plan.layer("draft", null).node.classList.remove("picking");
        show(this.prompt, h("span", RESTING));
        resolve(result);
      };
      const finish = () => places.length > 2 && end(places);
      const isAt = (place, other) => other && Math.hypot(place[0] - other[0], place[1] - other[1]) * plan.scale < CLOSE;
      plan.onClick = (clicked) => {
        if (!count && places.length > 2 && (isAt(clicked, places[0]) || isAt(clicked, places.at(-1)))) return finish();
        if (!isAt(clicked, places.at(-1))) places.push(snap(clicked).map(rounded));
        return places.length === count ? end(places) : drawWith();
      };
      plan.svg.onmousemove = (event) => drawWith(snap(plan.placeOf(event)));
      [this.isDrawing, this.cancel] = [true, () => end(null)];
      plan.node.classList.add("picking");
      drawWith();
      show(this.prompt, h("span.grow", text), !count && button("Finish", finish, "primary"), button("Cancel", this.cancel));
      this.prompt.scrollIntoView({ block: "nearest" });
    });
  }
}
