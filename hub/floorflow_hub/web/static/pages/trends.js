import { address, figures, get } from "../api.js";
import { chart } from "../chart.js";
import { card, h, show, soft, tile } from "../dom.js";
import { ask, button, choice, controls, field } from "../forms.js";
import * as say from "../format.js";

const column = (name) => (row) => row[name];
const minutes = (name) => (row) => row[name] && row[name] / 60;
const inMinutes = (value) => say.duration(60 * value);
const within = (row) => (row.served && row.within_target != null ? (100 * row.within_target) / row.served : null);
const inPercent = (value) => `${say.amount(value, 1)}%`;
const present = { title: "People present", value: column("people") };

/** What is shown of each kind of place. */
const MEASURES = {
  counts: () => [{ title: "In", value: column("in") }, { title: "Out", value: column("out") }],
  queues: ({ target_minutes: target, target_share: share }) => [
    { title: "Mean wait", unit: "minutes", value: minutes("mean_wait"), say: inMinutes, target, bound: "≥ " },
    { title: `Served within ${target ? `${target} min` : "target"}`, unit: "%", value: within, say: inPercent, target: share && 100 * share, isFloor: true, bound: "≤ " },
    { title: "95th percentile wait", unit: "minutes", value: minutes("p95_wait"), say: inMinutes, target, bound: "≥ " },
    { title: "Served", value: column("served") },
  ],
  zones: () => [present, { title: "Peak", value: column("peak") }, { title: "Mean stay", unit: "minutes", value: minutes("dwell"), say: inMinutes }],
  areas: () => [present],
};

const misses = ({ target, isFloor }, value) => target != null && (isFloor ? value < target : value > target);

/** Why a watched row has no value. A zone has no visit count where its crowd was too dense to follow. */
const describeMissing = (row) => (row.zone != null && row.left == null ? "Unknown" : row.withheld ? "Withheld" : "None");

function summary(measure, row, other, otherName) {
  const text = (each) => {
    const value = measure.value(each);
    return !each.coverage ? null : value == null ? describeMissing(each) : `${(each.at_least && measure.bound) || ""}${(measure.say ?? ((n) => say.amount(n, 1)))(value)}`;
  };
  const isBad = measure.value(row) != null && misses(measure, measure.value(row));
  return tile(measure.title, text(row), `${otherName}: ${text(other) ?? "no data"}${say.partly(other.coverage)}`, isBad ? "bad" : "");
}

const chartCard = (measure, suffix, name, rows, more) =>
  card(`${measure.title} ${suffix}${measure.unit ? `, in ${measure.unit}` : ""}`, null, chart(rows, {
    parts: [{ name, value: measure.value, colourOf: (row) => (misses(measure, measure.value(row)) ? "var(--bad)" : null) }],
    say: measure.say, target: measure.target, ...more,
  }));

function exportDialog(site) {
  const tables = [["counts", "Line counts"], ["queues", "Queues"], ["zones", "Zones"], ["areas", "People present"], ["periods", "Each period's configuration"], ["crowd", "Crowd behaviour"]];
  return ask("Export", [
    choice("Table", "table", tables),
    field("From", "start", { type: "date", required: true, value: say.daysAfter(say.today(), -30) }),
    field("To, inclusive", "last", { type: "date", required: true, value: say.today() }),
    choice("A row for each", "resolution", [["period", say.duration(site.period)], "hour", "day", "week", "month"], "hour"),
    choice("Format", "format", [["csv", "CSV"], ["parquet", "Parquet"]]),
  ], async ({ table, last, resolution, ...query }) => {
    const stretch = { ...query, end: say.daysAfter(last, 1), resolution: table === "periods" ? "period" : resolution };
    const response = await fetch(address(`/export/${table}`, stretch));
    if (!response.ok) throw new Error((await response.json()).error);
    const href = URL.createObjectURL(await response.blob());
    h("a", { href, download: `${table}.${query.format}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }, "Download");
}

export async function draw(main, site) {
  const removedShapes = (await get("/entities")).filter(({ removed }) => removed);
  const places = [
    ...site.queue.map((queue) => ["queues", queue, "Queue"]), ...site.line.map((line) => ["counts", line, "Line"]),
    ...site.zone.map((zone) => ["zones", zone, "Zone"]), ...site.area_names.map((name) => ["areas", { name }, "Area"]),
    ...removedShapes.map((shape) => [shape.type === "line" ? "counts" : `${shape.type}s`, shape, `Former ${shape.type}`]),
  ];
  const body = h(".stack");
  let turn = 0;

  async function load({ place, day, against, days }) {
    const [table, shape] = places[place], measures = MEASURES[table](shape), mine = ++turn;
    const rows = (first, last, resolution) => figures(table, { name: shape.name, start: first, end: say.daysAfter(last, 1), resolution });
    const [hours, otherHours, [whole], [otherWhole], daily] = await Promise.all([
      rows(day, day, "hour"), rows(against, against, "hour"), rows(day, day, "total"), rows(against, against, "total"), rows(say.daysAfter(day, 1 - days), day, "day"),
    ]);
    const [first, last] = [day, against].sort(), changeName = table === "areas" ? "Outline, cameras or grid changed" : "Redrawn";
    const changedDays = (await rows(first, last, "day")).filter((row) => row.geometry_changed).map((row) => say.day(row.start));
    if (mine !== turn) return;
    const [name, otherName] = [say.day(whole.start), say.day(otherWhole.start)];
    show(body,
      changedDays.length > 0 && soft(`${changeName} on ${changedDays.join(", ")}, so figures before and after may not be comparable.`),
      [...hours, whole, otherWhole, ...daily].some((row) => row.withheld) &&
        soft("A mean or wait of fewer than five people needs the live-points permission. Such periods are in every count, and join a longer span's means in groups of five."),
      table === "zones" && [whole, otherWhole].some((row) => row.coverage && row.left == null) &&
        soft("The mean stay is unknown, as people were at times too close together to follow at this frame rate."),
      h(".tiles", measures.map((measure) => summary(measure, whole, otherWhole, otherName)),
        tile("Watched", say.percent(whole.coverage), `of ${name}${day === say.today() ? ", which is not over" : ""}`)),
      measures.map((measure) => h(".grid",
        chartCard(measure, "by hour", name, hours, { other: { name: otherName, rows: otherHours }, changeName }),
        chartCard(measure, "by day", name, daily, { byDay: true, changeName }))));
  }

  const last = say.lastStoredDay(site);
  const hasAWeek = site.stored && site.stored[1] - site.stored[0] > 8 * 86400;
  show(main, controls([
    choice("Place", "place", places.map(([, { name }, kind], n) => [n, `${kind}: ${name}`])),
    field("Day", "day", { type: "date", value: last, required: true }),
    field("Against", "against", { type: "date", value: say.daysAfter(last, hasAWeek ? -7 : -1), required: true }),
    choice("Days before", "days", ["7", "30", "90", "365"], hasAWeek ? "30" : "7"),
    h(".grow"), button("Export", () => exportDialog(site)),
  ], load), body);
}
