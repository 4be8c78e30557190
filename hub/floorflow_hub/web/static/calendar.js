// A row for each day, coloured by what each period was.
import { h, hatching, onWidth, s, show } from "./dom.js";
import { colourOf } from "./format.js";

const LEFT = 78, TOP = 18;
const NEAR = 4; // Pixels within which a click means a rare period, which may be thinner than that.

export const judgedAs = (kind) => (/^c\d/.test(kind) ? { pattern: Number(kind.slice(1)) } : { status: kind });

/** `choose` is given the time that was clicked. Returns the node, and a way to mark a stretch. */
export function calendar(days, choose) {
  const row = days.length <= 10 ? 28 : days.length <= 40 ? 17 : 12, longest = Math.max(...days.map((day) => day.seconds));
  const svg = s("svg", { height: TOP + row * days.length, role: "img", "aria-label": "Calendar of configurations" });
  const node = h(".calendar", svg), marker = s("g");
  let scale, marked;

  function mark(stretch) {
    marked = stretch;
    const n = days.findIndex((day) => stretch && stretch[0] >= day.midnight && stretch[0] < day.midnight + day.seconds);
    const x = n >= 0 && LEFT + (stretch[0] - days[n].midnight) * scale;
    show(marker, n >= 0 && scale > 0 && s("rect.chosen", { x: x - 1, y: TOP + n * row - 1, width: (stretch[1] - stretch[0]) * scale + 2, height: row - 1, rx: 2 }));
  }

  onWidth(node, () => {
    const [pattern, hatch] = hatching(), paths = {};
    scale = (svg.clientWidth - LEFT - 4) / longest;
    days.forEach((day, n) => day.stretches.forEach(({ start, end, kind }) => {
      const width = Math.max((end - start) * scale + 0.3, kind === "rare" ? 3 : 0);
      paths[kind] = `${paths[kind] ?? ""}M${LEFT + (start - day.midnight) * scale} ${TOP + n * row}h${width}v${row - 3}h${-width}z`;
    }));
    const hours = [0, 3, 6, 9, 12, 15, 18, 21].filter((hour) => hour % 6 === 0 || scale * 10800 > 50);
    show(svg, pattern,
      hours.map((hour) => s("text", { x: LEFT + hour * 3600 * scale, y: 11 }, `${`${hour}`.padStart(2, 0)}:00`)),
      days.map((day, n) => [
        s("text", { y: TOP + (n + 0.5) * row + 2 }, day.title),
        s("rect", { x: LEFT, y: TOP + n * row, width: day.seconds * scale, height: row - 3, fill: hatch, opacity: 0.6 }),
      ]),
      Object.entries(paths).sort(([a], [b]) => (a === "rare") - (b === "rare"))
        .map(([kind, d]) => s("path", { d, "data-kind": kind, style: { fill: colourOf(judgedAs(kind)) } })),
      marker);
    mark(marked);
    node.scrollTop = node.scrollHeight;
  });
  svg.onclick = (event) => {
    const { left, top } = svg.getBoundingClientRect(), day = days[Math.floor((event.clientY - top - TOP) / row)];
    const time = day?.midnight + (event.clientX - left - LEFT) / scale;
    if (!day?.midnight || time < day.midnight || time >= day.midnight + day.seconds) return;
    const rare = day.stretches.find(({ start, end, kind }) => kind === "rare" && time > start - NEAR / scale && time < end + NEAR / scale);
    choose(rare ? Math.min(Math.max(time, rare.start), rare.end - 1) : time);
  };
  return { node, mark };
}
