// Step one: the site's name, and the picture of its plan.
import { send } from "../api.js";
import { card, h, soft } from "../dom.js";
import { ask, button, choice, field, number, told } from "../forms.js";
import { amount } from "../format.js";

const LARGEST = 20 * 2 ** 20;

function nameDialog(site) {
  const zones = [...new Set([site.timezone, "UTC", ...Intl.supportedValuesOf("timeZone")])];
  return ask("The site", [field("Name", "name", { value: site.name, required: true, maxlength: 200 }), choice("Time zone", "timezone", zones, site.timezone)],
    (values) => send("PUT", "/setup/site", values).then(() => location.reload()));
}

async function scale(pen, { left, bottom, width }) {
  const ends = await pen.pick("Click two points whose distance you know. The farther apart, the better.", { count: 2 });
  if (!ends) return;
  const drawn = Math.hypot(ends[1][0] - ends[0][0], ends[1][1] - ends[0][1]);
  await ask("Set the scale", number("Metres between them", "metres", null, { min: 0.1 }), ({ metres }) => {
    const factor = metres / drawn;
    return send("PUT", "/plan/frame", { left: left * factor, bottom: bottom * factor, width: width * factor });
  });
}

async function shift(pen, { left, bottom, width }) {
  const [place] = (await pen.pick("Click a point whose coordinates you know, or that is to be the origin.", { count: 1 })) ?? [];
  if (!place) return;
  await ask("That point is at", [number("x, in metres", "x", 0), number("y, in metres", "y", 0)],
    ({ x, y }) => send("PUT", "/plan/frame", { left: left + x - place[0], bottom: bottom + y - place[1], width }));
}

export function planStep({ site, pen, reload }) {
  const upload = told(async ({ target }) => {
    const [file] = target.files;
    target.value = "";
    if (file.size > LARGEST) throw new Error("The plan is over 20 MB; save it smaller.");
    await send("PUT", "/plan", file);
    await reload();
  });
  return [null, () => [
    card("Site", button("Change", () => nameDialog(site)), h("p", h("b", site.name), ` · ${site.timezone}`)),
    card("Plan", null,
      field(site.plan ? "Replace the picture" : "Upload a picture of the floor", "plan", { type: "file", accept: "image/png,image/jpeg,image/webp", onchange: upload }),
      site.plan ? [
        h("p", `The picture is ${amount(site.plan.width, 2)} m wide.`),
        h(".row", button("Set the scale", () => scale(pen, site.plan).then(reload), "primary"), button("Set the origin", () => shift(pen, site.plan).then(reload))),
        soft("Do this first. It moves only the picture: cameras and shapes keep their places in metres."),
      ] : soft("A PNG, JPEG or WebP of up to 20 MB, drawn to scale. It is optional.")),
  ]];
}
