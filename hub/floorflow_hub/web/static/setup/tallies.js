// Step four: a line's count against a tally made on the spot.
import { get, send } from "../api.js";
import { card, empty, h, pill, soft, table } from "../dom.js";
import { ask, button, choice, field, number } from "../forms.js";
import * as say from "../format.js";

const GOOD = 0.05;

function enter(site) {
  const end = Math.floor(say.hubTime() / site.period) * site.period;
  const time = (label, name, seconds) =>
    field(label, name, { type: "datetime-local", required: true, step: site.period % 60 ? 1 : 60, value: `${say.isoDay(seconds)}T${say.clockSeconds(seconds)}` });
  return ask("Enter a tally", [
    choice("Line", "line", site.line.map(({ name }) => name)), time("From", "start", end - 3 * site.period), time("To", "end", end),
    number("People in", "inward", null, { min: 0, step: 1 }), number("People out", "outward", null, { min: 0, step: 1 }),
  ], (values) => send("POST", "/tallies", values));
}

function checkItem({ id, line, start, end, inward, outward, counted_in: countedIn, counted_out: countedOut, coverage }, reload) {
  const isWhole = coverage > 0.999, wrong = (Math.abs(countedIn - inward) + Math.abs(countedOut - outward)) / Math.max(inward + outward, 1);
  const verdict = isWhole ? pill(`${say.percent(wrong, 1)} apart`, wrong <= GOOD ? "good" : "bad")
    : pill(coverage ? `only ${say.percent(coverage)} stored or watched` : "nothing stored yet", "warn");
  return h("article.item", h(".row", h("h3.grow", line), verdict, button("Remove", () => send("DELETE", "/tallies", null, { id }).then(reload))),
    soft(`${say.moment(start)} to ${say.clock(end)}`),
    table(["", "In", "Out"], [["Tally", inward, outward], ["Counted", countedIn ?? "–", countedOut ?? "–"]]));
}

export async function talliesStep({ site, reload }) {
  const checks = await get("/tallies");
  return [checks, () => card("Check a line", site.line.length > 0 && button("Enter a tally", () => enter(site).then(reload), "primary"),
    soft(`Count people at the line for whole periods of ${say.duration(site.period)}, until a hundred or so have passed.`),
    site.line.length ? checks.map((each) => checkItem(each, reload)) : empty("Draw a line first."))];
}
