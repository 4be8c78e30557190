import { every, get, me, settingsOf } from "../api.js";
import { h, show, showIfChanged } from "../dom.js";
import { button } from "../forms.js";
import * as layers from "../layers.js";
import { Plan } from "../plan.js";
import { camerasStep } from "../setup/cameras.js";
import { Pen } from "../setup/pen.js";
import { planStep } from "../setup/picture.js";
import { shapesStep } from "../setup/shapes.js";
import { talliesStep } from "../setup/tallies.js";

const STEPS = { plan: ["Plan", planStep], cameras: ["Cameras", camerasStep], shapes: ["Lines and zones", shapesStep], check: ["Check", talliesStep] };

export async function draw(main, site) {
  const plan = new Plan(layers.siteBounds(site), { zooms: true, tall: true }), pen = new Pen(plan);
  const tabs = h(".row"), panel = h(".stack");
  const current = () => (Object.hasOwn(STEPS, location.hash.slice(1)) ? location.hash.slice(1) : "plan");
  let drawnSite, turn = 0;

  async function reload() {
    const name = current(), mine = ++turn;
    const [newest, cameras] = await Promise.all([get("/site"), get("/cameras")]);
    // Each step gives what its panel depends on, and a way to draw it.
    const [state, drawPanel] = await STEPS[name][1]({ site: newest, cameras, pen, reload });
    if (mine !== turn) return;
    if (!pen.isDrawing) plan.fit(layers.siteBounds(newest, cameras));
    if (drawnSite !== (drawnSite = settingsOf(newest))) {
      plan.layer("picture", layers.picture(newest)).layer("shapes", layers.shapes(newest)).layer("labels", layers.labels(newest));
      show(document.getElementById("site-name"), newest.name);
    }
    plan.layer("views", layers.views(cameras));
    showIfChanged(panel, [name, drawnSite, state], drawPanel);
    showIfChanged(tabs, name, () => Object.entries(STEPS).map(([step, [title]], n) => {
      const tab = button(`${n + 1}. ${title}`, () => (location.hash = step));
      tab.setAttribute("aria-pressed", step === name);
      return tab;
    }));
  }

  window.onhashchange = () => {
    pen.cancel();
    reload();
  };
  show(main, tabs, h(".split.even", h("section.card.sticky", pen.prompt, plan.node), panel));
  every(2, reload);
  if (me.seesPoints) every(0.5, async () => plan.layer("points", layers.points((await get("/points").catch(() => null))?.points)));
}
