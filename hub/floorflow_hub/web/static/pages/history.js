import { figures, get, me, send } from "../api.js";
import { calendar, judgedAs } from "../calendar.js";
import { card, empty, h, key, pill, show, soft, swatch, table } from "../dom.js";
import { areaChoice, ask, button, choice, controls, field, lines, told } from "../forms.js";
import * as say from "../format.js";
import { mapPlan } from "../layers.js";

const LENGTHS = [["14", "2 weeks"], ["35", "5 weeks"], ["91", "3 months"], ["366", "A year"]];

/** The area's row, or the whole floor's if that is from before the area was drawn. */
const findAreaRow = (rows, area) =>
  [area, "floor"].map((name) => rows.find((row) => row.area === name && row.coverage)).find(Boolean) ?? { ...rows[0], status: "no-data", pattern: null, coverage: 0 };

/** Resolves to the start and end of the stored period that contains `time`, whatever its length. */
async function findPeriod(area, time) {
  const [{ start, end }] = await figures("areas", { start: Math.floor(time), end: Math.floor(time) + 1, name: area });
  return [start, end].map(say.secondsOf);
}

async function periodDetail(site, area, [start, end], nameOf) {
  const merged = (kind) => figures(kind, { start, end, resolution: "total" });
  const [{ seen, usual, withheld }, totals, firstPeriods, counts, queues] = await Promise.all([
    get("/map", { area, start, end }), merged("areas"), figures("periods", { start, end: start + 1 }), merged("counts"), merged("queues"),
  ]);
  const [whole, first] = [totals, firstPeriods].map((rows) => findAreaRow(rows, area));
  const mapped = (map, text) => h("figure", mapPlan(site, map, text), h("figcaption", text));
  const orUnknown = (row, text) => (row.coverage ? text ?? (row.served ? "too few people" : "none") : "no data");
  return [
    h("p", swatch(say.colourOf(first)), h("b", nameOf(first)),
      whole.coverage > 0 && ` · ${whole.people == null ? "fewer than five people" : say.people(whole.people)} present${whole.area === area ? "" : " on the whole floor"}${say.partly(whole.coverage)}`),
    seen ? h(".grid", mapped(seen, `Darkest is ${say.percent(seen.top)} of the time; grey is unknown`), usual && mapped(usual, "The normal periods most like it"))
      : empty(withheld ? `Its map is withheld. ${say.WITHHELD_REASON}` : whole.coverage ? "Its map is no longer kept." : "No camera watched this period."),
    counts.length > 0 && table(["Line", "In", "Out"], counts.map((row) =>
      [`${row.line}${say.partly(row.coverage)}`, orUnknown(row, row.in), orUnknown(row, row.out)])),
    queues.length > 0 && table(["Queue", "Served", "Mean wait", "95th percentile"], queues.map((row) =>
      [`${row.queue}${say.partly(row.coverage)}`, orUnknown(row, row.served), ...[row.mean_wait, row.p95_wait].map((wait) => orUnknown(row, say.wait(wait, row.at_least)))])),
  ];
}

function configurationCard(site, { number, name, map, withheld }, share, edit) {
  const rename = () => ask(`Name configuration ${number}`, field("Name", "name", { value: name, maxlength: 80 }),
    (values) => edit({ type: "rename", number, name: values.name ?? "" }));
  const title = say.configurationName({ pattern: number, name });
  return h("figure.stack.tight", h(".row", h("h3.grow", swatch(say.colourOf({ pattern: number })), title), h("span.soft", say.percent(share)),
    me.isAdmin && button("Rename", rename)), withheld ? empty(`Its map is withheld. ${say.WITHHELD_REASON}`) : mapPlan(site, map, title));
}

function eventItem({ start, end, summary, expected, note, irregularity }, look, edit) {
  const time = `${start}`;
  const annotate = () => ask("What happened?", lines("Note", "text", note, { maxlength: 2000 }), ({ text }) => edit({ type: "note", time, text: text ?? "" }));
  return h("article.item",
    h(".row", h("h3", say.moment(start)), h("span.soft.grow", `${say.duration(end - start)} · irregularity ${say.amount(irregularity, 1)}`),
      expected && pill("Expected"), button("Show", () => look([start, end])),
      me.isAdmin && [button("Note", annotate), button(expected ? "Not expected" : "Expected", () => edit({ type: "expect", time, undo: expected }))]),
    h("p", `${summary}.`), note && h("p.soft", h("b", "Note: "), note));
}

export async function draw(main, site) {
  const body = h(".stack"), detail = h(".stack.sticky");
  let chosen, turn = 0;

  async function load(values) {
    const { area, until, days } = values, mine = ++turn;
    const stretch = { area, start: say.daysAfter(until, 1 - days), end: say.daysAfter(until, 1) };
    const [rows, configurations, events] = await Promise.all([get("/calendar", stretch), get("/configurations", { area }), get("/events", stretch)]);
    if (mine !== turn) return;
    if (!rows.length) return show(body, empty("No period in these days has been analysed. One is, a few minutes after a placed camera has watched it."));
    const names = new Map(configurations.map(({ number, name }) => [number, name]));
    const nameOf = (judged) => say.configurationName({ ...judged, name: names.get(judged.pattern) });
    const spent = {}, stretches = rows.flatMap((row) => row.stretches);
    for (const { start, end, kind } of stretches) spent[kind] = (spent[kind] ?? 0) + end - start;
    const all = Object.values(spent).reduce((a, b) => a + b);
    const showPeriodAt = async (time) => look(await findPeriod(area, time));
    const drawn = calendar(rows, told(showPeriodAt));
    const edit = (change) => send("POST", "/edits", { ...change, area }).then(() => load(values));

    async function look(span, { scroll = true } = {}) {
      drawn.mark((chosen = span));
      const content = await periodDetail(site, area, span, nameOf);
      const steps = [button("Earlier", () => showPeriodAt(span[0] - 1)), button("Later", () => showPeriodAt(span[1]))];
      if (chosen === span) show(detail, card(`${say.moment(span[0])} to ${say.clock(span[1])}`, steps, content));
      if (scroll) detail.scrollIntoView({ block: "nearest", behavior: "smooth" });
    }

    const kinds = Object.keys(spent).sort().map(judgedAs);
    show(body,
      h(".split.even", h(".stack",
        card("Calendar", soft("Click a period to see it"), drawn.node, key(...kinds.map((judged) => [swatch(say.colourOf(judged)), nameOf(judged)]), [h("i.no-data"), "No data"])),
        card("Rare events", null, events.length ? events.map((event) => eventItem(event, look, edit)) : empty("None in these days."))), detail),
      card("Configurations", soft("The ways in which the floor is used again and again"), h(".gallery",
        configurations.filter(({ number }) => spent[`c${number}`]).map((each) => configurationCard(site, each, spent[`c${each.number}`] / all, edit)))));
    const isShown = chosen && chosen[0] >= stretches[0].start && chosen[0] < stretches.at(-1).end;
    await look(isShown ? chosen : await findPeriod(area, stretches.at(-1).end - 1), { scroll: false });
  }

  // The whole floor's history is part of every area's, so it is not listed.
  const removedAreas = (await get("/entities")).filter(({ type, name, removed }) => type === "area" && removed && name !== "floor");
  show(main, controls([
    areaChoice({ area_names: [...site.area_names, ...removedAreas.map(({ name }) => name)] }),
    choice("Show", "days", LENGTHS), field("Up to", "until", { type: "date", value: say.lastStoredDay(site), required: true }),
    h(".grow"), site.stored && h("a.button", { href: "/report", target: "_blank" }, "Printable report"),
  ], load), body);
}
