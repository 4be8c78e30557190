// Step three: lines, zones, queues, masks and areas.
import { send } from "../api.js";
import { card, h, s, soft } from "../dom.js";
import { listExits, projectOntoOutline } from "../exits.js";
import { ask, button, check, confirmed, field, lines, number } from "../forms.js";
import { exits } from "../layers.js";

const KINDS = {
  line: ["Lines", "Counts crossings. The arrow shows which way is in."],
  zone: ["Zones", "People, density and stays in one place."],
  queue: ["Queues", "Length and waits. Draw it beyond the longest queue."],
  mask: ["Masks", "Points in it never leave the node."],
  area: ["Areas", "Each has its own configurations and behaviour. With none, the whole floor is one."],
};

/** Resolves to the two ends of one more exit on `outline`, or to null. */
function pickExit(pen, outline, knownExits) {
  const preview = (ends) => [s("path.queue", { d: pen.plan.path(outline) }), exits(pen.plan, outline, ends.length === 2 ? [...knownExits, ends] : knownExits)];
  const snap = (point) => projectOntoOutline(outline, point).point;
  return pen.pick("Click the two ends of an exit, where people are served.", { count: 2, snap, preview });
}

async function drawn(kind, pen, old) {
  if (kind === "line") {
    const direction = old ? "It keeps its direction, from whichever end you start." : "In is to the left, looking from the first to the second.";
    const ends = await pen.pick(`Click the line's two ends. ${direction}`, { count: 2 });
    return ends && { ends };
  }
  const outline = await pen.pick(`Click the ${kind}'s corners in order, and then the first again.`);
  if (!outline || kind !== "queue") return outline && { outline };
  const exit = await pickExit(pen, outline, old?.other_exits ?? []);
  // The further exits move onto the new outline, where the dialog shows them for checking.
  const moveExit = (ends) => ends.map((end) => projectOntoOutline(outline, end).point.map((value) => Math.round(100 * value) / 100));
  return exit && { outline, exit, other_exits: old?.other_exits.map(moveExit) };
}

const written = (places) => places.map((place) => place.join(", ")).join("\n");

function read(text = "") {
  return text.trim().split(/\n+/).map((line) => {
    const place = line.trim().split(/\s*[,;]\s*|\s+/).map((part) => (part === "" ? NaN : Number(part)));
    if (place.length !== 2 || place.some(Number.isNaN)) throw new Error(`“${line}” is not x, y in metres, as 2.5, 10.`);
    return place;
  });
}

function parseExits(text) {
  const ends = read(text);
  if (ends.length % 2) throw new Error(`The exits have ${ends.length} ends; give two rows for each exit.`);
  const [exit, ...otherExits] = ends.flatMap((end, index) => (index % 2 ? [] : [[end, ends[index + 1]]]));
  return { exit, other_exits: otherExits };
}

function describe(kind, shape, isNew) {
  const list = kind === "line" ? "ends" : "outline";
  const pointsField = (label, name, points) => lines(`${label}: x, y in metres`, name, written(points), { rows: Math.min(points.length, 5), required: true });
  return ask(isNew ? `New ${kind}` : `Change ${shape.name}`, [
    isNew && field("Name", "name", { required: true, maxlength: 80 }),
    kind === "queue" && [
      number("Target wait, in minutes", "minutes", shape.target_minutes ?? 10, { min: 0.1 }),
      number("For this % of people", "share", Math.round(1e4 * (shape.target_share ?? 0.95)) / 100, { min: 1, max: 100 }),
    ],
    pointsField(`Its ${list}`, list, shape[list]),
    kind === "queue" && pointsField("Its exits, two rows each", "exit", listExits(shape).flat()),
    kind === "line" && check(isNew ? "Swap in and out" : "Swap in and out, in its history too", "swap"),
  ], ({ name, minutes, share, swap, ...texts }) => send(isNew ? "POST" : "PUT", `/setup/${kind}`, {
    name: isNew ? name.trim() : shape.name,
    [list]: read(texts[list]),
    swapped: swap ? !shape.swapped : undefined,
    ...(kind === "queue" && { ...parseExits(texts.exit), target_minutes: minutes, target_share: share / 100 }),
  }));
}

export function shapesStep({ site, pen, reload }) {
  async function sketch(kind, old) {
    const shape = await drawn(kind, pen, old);
    if (shape && (await describe(kind, { ...old, ...shape }, !old))) await reload();
  }
  async function addExit(queue) {
    const ends = await pickExit(pen, queue.outline, listExits(queue));
    if (ends) await send("PUT", "/setup/queue", { ...queue, other_exits: [...queue.other_exits, ends] }).then(reload);
  }
  const rename = (kind, { name }) => ask(`Rename ${name}`, [
    field("Name", "name", { value: name, required: true, maxlength: 80 }),
    kind !== "mask" && soft("Its history, alerts and tallies follow it. Feeds and exports use the new name from now on."),
  ], (values) => send("PUT", "/setup/name", { type: kind, name, new_name: values.name.trim() })).then(reload);
  const remove = (kind, { name }) =>
    confirmed(`Remove ${name}?`, "What is stored of it is kept.", () => send("DELETE", `/setup/${kind}`, null, { name })).then(reload);
  return [null, () => Object.entries(KINDS).map(([kind, [title, purpose]]) =>
    card(title, button(`Draw ${kind === "area" ? "an" : "a"} ${kind}`, () => sketch(kind)), soft(purpose), site[kind].map((shape) =>
      h(".item", h("h3", shape.name), h(".row", button("Change", () => describe(kind, shape).then(reload)), button("Rename", () => rename(kind, shape)),
        button("Redraw", () => sketch(kind, shape)), kind === "queue" && button("Add an exit", () => addExit(shape)),
        button("Remove", () => remove(kind, shape)))))))];
}
