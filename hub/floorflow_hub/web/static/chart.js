// Bars over time. A span that was not watched is hatched, and one that was only partly is faint.
import { h, hatching, key, onWidth, s, show, swatch } from "./dom.js";
import { amount, clock, date, day, hubTime, partly, secondsOf } from "./format.js";

const HEIGHT = 180, TOP = 8, BOTTOM = 22, LEFT = 42;
const CHANGE_COLOUR = "var(--c4)", WITHHELD_COLOUR = "color-mix(in srgb, var(--accent) 14%, transparent)";

function levelsUpTo(most) {
  const power = 10 ** Math.floor(Math.log10(most / 4));
  const step = power * [1, 2, 5, 10].find((times) => times * power >= most / 4);
  return Array.from({ length: Math.ceil(most / step - 1e-9) + 1 }, (_, n) => n * step);
}

/**
 * `parts` are stacked, each { name, value(row), colour }. `other` is { name, rows }, drawn as a line
 * at the same times of day. A row with `geometry_changed` is marked, and described by `changeName`.
 */
export function chart(rows, { parts, other, target, say = (value) => amount(value, 1), byDay = false, changeName = "Redrawn" }) {
  const svg = s("svg", { role: "img", "aria-label": parts.map((part) => part.name).join(", ") });
  const caption = h("figcaption");
  const total = (row) => (row && parts[0].value(row) != null ? parts.reduce((sum, part) => sum + part.value(row), 0) : null);
  // By the clock, since a day on which the clocks change has another number of hours.
  const others = new Map(other?.rows.map((row) => [clock(row.start), row]));
  const compared = rows.map((row) => (other ? total(others.get(clock(row.start))) : null));
  const levels = levelsUpTo(Math.max(target ?? 0, ...rows.map(total), ...compared) || 1);
  const y = (value) => HEIGHT - BOTTOM - (value / levels.at(-1)) * (HEIGHT - TOP - BOTTOM);
  const legend = () => key(
    ...(parts.length > 1 || other ? parts : []).map((part) => [swatch(part.colour ?? "var(--accent)"), part.name]),
    other && [swatch("var(--second)"), other.name],
    rows.some(isUnwatched) && [h("i.no-data"), "No data"],
    rows.some((row) => row.geometry_changed) && [swatch(CHANGE_COLOUR), changeName],
    rows.some(isWithheld) && [swatch(WITHHELD_COLOUR), "Withheld: fewer than five people"],
  );
  const isWithheld = (row) => row.withheld && total(row) == null;
  const isUnwatched = (row) => !row.coverage && secondsOf(row.end) < hubTime() - 60;

  function draw() {
    const width = svg.clientWidth, step = (width - LEFT) / rows.length, x = (n) => LEFT + n * step;
    const gap = step > 6 ? Math.min(step / 5, 6) : 0, [pattern, hatch] = hatching();
    const column = (n) => ({ x: x(n), width: step, y: TOP, height: y(0) - TOP });
    const bars = rows.map((row, n) => {
      if (isUnwatched(row)) return s("rect", { ...column(n), fill: hatch, opacity: 0.6 });
      if (isWithheld(row)) return s("rect.withheld", { ...column(n), style: { fill: WITHHELD_COLOUR } });
      let below = 0;
      return total(row) != null && parts.map((part) => {
        const base = y(below), height = Math.max(base - y((below += part.value(row))), parts.length > 1 ? 0 : 1);
        const style = { fill: part.colourOf?.(row) ?? part.colour ?? "var(--accent)" };
        const box = { x: x(n) + gap / 2, width: step - gap + (gap ? 0 : 0.4), y: base - height, height, rx: Math.min(gap, 2) };
        return s(`rect.${row.coverage < 0.95 ? "partial" : ""}`, { ...box, style });
      });
    });
    const apart = (byDay ? [1, 2, 7, 14, 28] : [1, 2, 3, 6, 12]).find((count) => count * step > 52) ?? Math.ceil(60 / step);
    const ticks = rows.map((row, n) => n % apart === 0 && x(n) < width - 20 &&
      s("text", { x: x(byDay ? n + 0.5 : n), y: HEIGHT - 5, "text-anchor": "middle" }, (byDay ? date : clock)(row.start)));
    const line = compared.map((value, n) => (value == null ? "" : `${compared[n - 1] == null ? "M" : "L"}${x(n + 0.5)} ${y(value)}h0`));
    const changes = rows.map((row, n) => row.geometry_changed &&
      s("path.change", { d: `M${x(n)} ${y(0)}V${TOP}l-4 -6h8l-4 6`, style: { stroke: CHANGE_COLOUR, fill: CHANGE_COLOUR, strokeWidth: 2 } }));
    const cursor = s("rect.cursor");
    show(svg, pattern,
      levels.map((level) => [
        s("path.rule", { d: `M${LEFT} ${y(level)}H${width}` }),
        s("text", { x: LEFT - 6, y: y(level) + 4, "text-anchor": "end" }, levels.at(-1) >= 1e4 && level ? `${level / 1e3}k` : amount(level, 3)),
      ]),
      bars, changes, ticks, other && s("path.compared", { d: line.join("") }),
      target != null && s("path.target", { d: `M${LEFT} ${y(target)}H${width}` }), cursor);
    svg.onpointermove = svg.onpointerdown = (event) => {
      const n = Math.floor((event.clientX - svg.getBoundingClientRect().left - LEFT) / step), row = rows[n];
      if (!row) return;
      for (const [name, value] of Object.entries(column(n))) cursor.setAttribute(name, value);
      const values = parts.map((part) => `${parts.length > 1 ? `${part.name} ` : ""}${say(part.value(row) ?? 0)}`);
      show(caption, byDay ? day(row.start) : `${clock(row.start)} to ${clock(row.end)}`, ": ",
        h("b", !row.coverage ? "no data" : total(row) == null ? (row.withheld ? "withheld: fewer than five people" : "no value") : values.join(", ")), partly(row.coverage), row.geometry_changed && ` · ${changeName}`,
        compared[n] != null && ` · ${other.name}: ${say(compared[n])}`);
    };
    svg.onpointerleave = () => {
      cursor.removeAttribute("width");
      show(caption, legend());
    };
  }

  const figure = h("figure.chart", svg, show(caption, legend()));
  onWidth(figure, draw);
  return figure;
}
