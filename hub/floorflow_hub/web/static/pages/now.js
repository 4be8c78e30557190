import { every, figures, get, me } from "../api.js";
import { chart } from "../chart.js";
import { card, empty, h, key, show, showIfChanged, table, tile } from "../dom.js";
import { check } from "../forms.js";
import * as say from "../format.js";
import * as layers from "../layers.js";
import { Plan } from "../plan.js";
import { buildLateNotice } from "../late_cameras.js";
import { onNow } from "../pulse.js";

export const followsSettings = true;
const HEAT = 900; // seconds
const STORE_DELAY_SECONDS = 45; // By then, a period that has ended is stored.
const MOST_AREAS = 16, MOST_TILES = 4; // For the heat layer, and of lines.

function tiles(site, now) {
  const areas = Object.entries(now.areas), about = (name, text) => (areas.length > 1 ? name : text);
  return [
    areas.map(([name, { people, coverage }]) => tile(about(name, "People present"), say.amount(people),
      coverage ? `${about("people present", name)}${say.partly(coverage)}` : "Not in view now")),
    site.queue.filter(({ name }) => now.queues[name]).map(({ name, target_minutes: target }) => {
      const { people, predicted_wait: wait, at_least: atLeast, coverage, unknown_reason: reason } = now.queues[name];
      const value = people === 0 ? "No queue" : say.wait(wait, atLeast);
      const detail = coverage ? `${say.amount(people)} queueing · target ${target} min${say.partly(coverage)}` : reason ? `Unknown: ${reason}` : "Not in view now";
      return tile(`Wait at ${name}`, value, detail, people && wait > 60 * target ? "bad" : "");
    }),
    site.line.length <= MOST_TILES && Object.entries(now.lines).map(([name, line]) =>
      tile(`In today at ${name}`, say.amount(line.today_in), line.is_recounting ? "Counting late frames" : line.unknown_reason ? `Not counted now: ${line.unknown_reason}` : line.today_in == null ? "Not in view today"
        : `${say.amount(line.today_out)} out${line.coverage ? say.partly(line.today_coverage) : " · not in view now"}`)),
    areas.map(([name, { configuration: judged }]) =>
      tile(about(`Configuration of ${name}`, "Configuration"), judged && say.configurationName(judged, "No."),
        judged ? `In the period from ${say.clock(judged.start)}` : "No recent period is analysed", judged?.status === "rare" ? "bad" : "")),
  ];
}

export const alertRow = ({ name, place, text, start }) =>
  h(".alert", h("b", `${name} · ${place}`), h("span", text), h("span.soft", `since ${say.isoDay(start) === say.today() ? say.clock(start) : say.moment(start)}`));

const zoneTable = (now) => table(["Zone", "People", "Per m²"], Object.entries(now.zones).map(([name, zone]) =>
  [`${name}${say.partly(zone.coverage)}`, say.amount(zone.people) ?? "unknown", zone.density?.toFixed(2) ?? "–"]));

const lineTable = (now) => table(["Line", "In today", "Out today"], Object.entries(now.lines).map(([name, line]) =>
  [`${name}${line.coverage ? "" : ` · ${line.unknown_reason ?? "not in view"}`}`, say.amount(line.today_in) ?? "unknown", say.amount(line.today_out) ?? "unknown"]));

function floorCard(site, firstCameras) {
  const plan = new Plan(layers.siteBounds(site, firstCameras), { zooms: true });
  plan.layer("picture", layers.picture(site)).layer("shapes", layers.shapes(site)).layer("labels", layers.labels(site));
  const shown = { heat: true, people: me.seesPoints };
  let cameras = firstCameras, heat = [], drawnFor, heatPeriodIndex;

  const drawHeat = () => plan.layer("map", shown.heat ? layers.maps(heat, "heat") : null);
  const toggle = (label, name) => check(label, name, true, { onchange: ({ target }) => {
    shown[name] = target.checked;
    drawHeat();
  } });
  every(15, async () => {
    cameras = await get("/cameras");
    plan.fit(layers.siteBounds(site, cameras));
    const end = say.hubTime(), start = end - Math.max(HEAT, site.period) - site.period;
    const periodIndex = Math.floor((end - STORE_DELAY_SECONDS) / site.period);
    if (periodIndex === heatPeriodIndex && heat.some(Boolean)) return;
    heat = await Promise.all(site.area_names.slice(0, MOST_AREAS).map(async (area) => (await get("/map", { area, start, end })).seen));
    heatPeriodIndex = periodIndex;
    drawHeat();
  });
  onNow((now) => {
    const watching = cameras.filter(({ name }) => now.watching.includes(name)), state = JSON.stringify(watching);
    if (state !== drawnFor) plan.layer("unwatched", layers.unwatched(site, watching));
    drawnFor = state;
  });
  if (me.seesPoints) {
    every(0.5, async () => {
      const answer = shown.people && (await get("/points", {}, 4).catch(() => null));
      plan.layer("points", layers.points(answer?.points));
    });
  }
  return card("Floor", [me.seesPoints && toggle("People", "people"), toggle("Heat", "heat")], h(".live", plan.node),
    key(me.seesPoints && [h("i.dot"), "A person"], [h("i.ramp"), "Time occupied, in the last quarter of an hour"], [h("i.no-data"), "Not watched now"]));
}

function todayCard(site) {
  const [queue] = site.queue, body = h(".stack");
  const [kind, name] = queue ? ["queues", queue.name] : ["areas", site.area_names[0]];
  const style = queue
    ? { parts: [{ name: "Today", value: (row) => row.mean_wait && row.mean_wait / 60 }], target: queue.target_minutes, say: (minutes) => say.duration(60 * minutes) }
    : { parts: [{ name: "Today", value: (row) => row.people }] };
  every(60, async () => {
    const [rows, before] = await Promise.all([0, -1].map((days) => figures(kind,
      { name, start: say.daysAfter(say.today(), days), end: say.daysAfter(say.today(), days + 1), resolution: "hour" })));
    show(body, chart(rows, { ...style, other: { name: "Yesterday", rows: before } }));
  });
  return card(queue ? `Mean wait at ${name}, in minutes` : `People present in ${name}`, null, body);
}

export async function draw(main, site) {
  const cameras = await get("/cameras");
  const [alerts, figuresNow, zones, lines] = [h(".stack.tight.live"), h(".tiles.live"), h(".live"), h(".live")];
  const advice = me.isAdmin ? h("a", { href: "/setup" }, "Set up the site.") : "An admin can set the site up.";
  show(main,
    !cameras.some((camera) => camera.pose) && empty("No camera is placed yet, so nothing is counted. ", advice),
    alerts, figuresNow,
    h(".split", floorCard(site, cameras), h(".stack", todayCard(site),
      site.zone.length > 0 && card("Zones", null, zones), site.line.length > MOST_TILES && card("Lines", null, lines))));
  onNow((now) => {
    showIfChanged(alerts, [now.alerts, now.late_cameras, say.today()], () => [now.alerts.map(alertRow), buildLateNotice(now.late_cameras)]);
    showIfChanged(figuresNow, [now.areas, now.queues, now.lines], () => tiles(site, now));
    showIfChanged(zones, now.zones, () => zoneTable(now));
    showIfChanged(lines, now.lines, () => lineTable(now));
  });
}
