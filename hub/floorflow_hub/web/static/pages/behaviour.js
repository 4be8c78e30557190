import { every, figures, get, me, send } from "../api.js";
import { chart } from "../chart.js";
import { card, empty, h, pill, s, show, showIfChanged, soft, table, tile } from "../dom.js";
import { areaChoice, ask, button, choice, controls, field } from "../forms.js";
import * as say from "../format.js";
import { picture } from "../layers.js";
import { Plan, boundsOf } from "../plan.js";
import { onNow } from "../pulse.js";

const VALENCES = { positive: "var(--c2)", normal: "var(--c11)", negative: "var(--bad)" };
const capital = (text) => text && text[0].toUpperCase() + text.slice(1);

function tiles(site, crowd) {
  const fewerThanFive = crowd.people != null && "Withheld";
  const [door, heading] = Object.entries(crowd.heading_for ?? {}).sort(([, a], [, b]) => b - a)[0] ?? [];
  const shares = Object.entries(crowd.valences ?? {}).filter(([, share]) => share).map(([name, share]) => `${say.percent(share)} ${name}`);
  return [
    tile("People now", say.amount(crowd.people), door ? `About ${say.amount(heading)} heading for ${door}` : ""),
    [60, 300].map((seconds) => tile(`Forecast in ${say.duration(seconds)}`, say.amount(crowd.people_ahead?.[seconds]), "people present")),
    tile("Delay so far", crowd.delay == null ? fewerThanFive || null : say.duration(Math.max(crowd.delay, 0)),
      crowd.delay == null ? "Shown from five people up" : `and ${say.amount(Math.max(crowd.detour, 0), 1)} m of detour on average, outside queues`),
    site.valence_purpose && tile("Crowd emotion", capital(crowd.valence) ?? (fewerThanFive || null),
      shares.join(", ") || "Shown from five people up", crowd.valence === "negative" ? "bad" : ""),
  ];
}

const doors = (entrances) => (plan) => Object.entries(entrances).map(([name, place]) =>
  s("g.door", { transform: `translate(${plan.at(place)})` }, s("circle", { r: 10 }), s("text", { y: 4 }, name)));

const cells = (zones, shades = []) => (plan) =>
  zones.map((corners, n) => s("path.cell", { d: plan.path(corners), "fill-opacity": shades[n] ?? 0 }));

function routesCard(site, area, learned, reload) {
  const plan = new Plan(boundsOf(learned.zones.flat()), { zooms: true, label: "Routes" });
  plan.layer("picture", picture(site)).layer("shapes", cells(learned.zones)).layer("labels", doors(learned.entrances));
  const relabel = ({ origin, destination, label }) => ask(`Label the route from ${origin} to ${destination}`,
    choice("Valence", "valence", [["rule", "By the rule"], ...Object.keys(VALENCES)], label),
    ({ valence }) => send("POST", "/edits", { type: "relabel", area, origin, destination, valence }).then(reload));
  const excludesQueues = ({ traffic }) => traffic.excludes_queues && site.queue.length > 0;
  const list = table(["Route", "Walkers", "Usually", ""], learned.routes.map(({ traffic }, n) => [
    button(`${traffic.origin} → ${traffic.destination}`, () => choose(n)), say.amount(traffic.walkers),
    `${say.duration(traffic.seconds)}, ${say.amount(traffic.metres)} m${excludesQueues({ traffic }) ? " *" : ""}`,
    me.isAdmin && site.valence_purpose ? button(capital(traffic.label) ?? "Label", () => relabel(traffic)) : traffic.label && pill(traffic.label),
  ]), "No route has had five walkers yet.");

  function choose(number) {
    list.querySelectorAll("tbody tr").forEach((row, n) => row.classList.toggle("chosen", n === number));
    plan.layer("routes", () => learned.routes[number]?.steps.map(([ends, share]) =>
      s("path.route", { d: plan.path(ends, false), "stroke-width": 1 + 9 * Math.min(share, 1), opacity: 0.35 + 0.65 * share })));
  }

  choose(0);
  return [plan, h(".split.even",
    card("Routes", soft(`A thicker stroke has more walkers.${me.seesPoints ? " Shading is where people are expected in a minute." : ""}`), plan.node),
    card("The busiest", soft(`of ${say.amount(learned.journeys)} journeys`), h(".routes", list),
      soft(`Times and distances are medians of the whole journey.${learned.routes.some(excludesQueues) ? " * Without queues, until more journeys are measured." : ""}`)))];
}

export async function draw(main, site) {
  const now = h(".tiles.live"), body = h(".stack");
  let area, shade;

  async function load(values) {
    ({ area } = values);
    const stretch = { name: area, start: values.day, end: say.daysAfter(values.day, 1), resolution: "hour" };
    const [learned, hours] = await Promise.all([get("/routes", { area }), figures("crowd", stretch)]);
    const [plan, routes] = learned.zones.length ? routesCard(site, area, learned, () => load(values)) : [];
    shade = (zones) => {
      const expected = zones?.map((zone) => zone.ahead[60] ?? 0) ?? [], most = Math.max(1, ...expected);
      plan?.layer("shapes", cells(learned.zones, expected.map((people) => (0.35 * Math.max(people, 0)) / most)));
    };
    const shares = Object.entries(VALENCES).map(([name, colour]) => ({ name: capital(name), colour, value: (row) => row[name] && 100 * row[name] }));
    show(body, learned.learning && empty(`Still learning: ${learned.learning}.`), routes, h(".grid",
      card("Mean delay by hour, in seconds", null, chart(hours, { parts: [{ name: "Delay", value: (row) => row.delay && Math.max(row.delay, 0) }], say: say.duration })),
      site.valence_purpose && card("Crowd emotion by hour, in % of the people", null, chart(hours, { parts: shares, say: (share) => `${say.amount(share)}%` }),
        soft(`This is a label on movement, not a measure of feeling. Purpose: ${site.valence_purpose}`))));
  }

  show(main, controls([
    areaChoice(site),
    field("Day", "day", { type: "date", value: say.today(), required: true }),
  ], load), now, body);
  onNow(({ crowds }) => showIfChanged(now, crowds[area], () => !crowds[area].learning && tiles(site, crowds[area])));
  if (me.seesPoints) every(2, async () => shade?.((await get("/points")).zones[area]));
}
