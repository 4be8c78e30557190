// What can be drawn on a plan.
import { address } from "./api.js";
import { hatching, s } from "./dom.js";
import { listExits, traceExit } from "./exits.js";
import { Plan, boundsOf } from "./plan.js";

const pictureBounds = ({ left, bottom, width, columns, rows }) => [left, bottom, left + width, bottom + (width * rows) / columns];
const cornersOf = ([left, bottom, right, top]) => [[left, bottom], [right, top]];

/** A camera faces along its own y axis. */
function onPlan([x, y], [atX, atY, heading]) {
  const cos = Math.cos((heading * Math.PI) / 180), sin = Math.sin((heading * Math.PI) / 180);
  return [atX + x * sin + y * cos, atY - x * cos + y * sin];
}

const ringsOf = ({ outline, pose }) => (pose ? outline.map((ring) => ring.map((place) => onPlan(place, pose))) : []);
const viewPath = (plan, camera) => ringsOf(camera).map((ring) => plan.path(ring)).join("");

/** The picture and the shapes; with no picture, also what the cameras see. */
export const siteBounds = (site, cameras = []) => boundsOf([
  ...(site.plan ? cornersOf(pictureBounds(site.plan)) : cameras.flatMap(ringsOf).flat()),
  ...cameras.filter((camera) => camera.pose).map((camera) => camera.pose),
  ...["area", "zone", "queue", "mask", "line"].flatMap((table) => site[table].flatMap((shape) => shape.outline ?? shape.ends)),
]);

export const picture = ({ plan: stored }) => (plan) =>
  stored && s("image.picture", { ...plan.box(pictureBounds(stored)), href: address("/plan", { v: stored.digest }) });

export const maps = (some, style = "cells") => (plan) =>
  some.map((map) => map && s(`image.${style}`, { ...plan.box(map.bounds), href: map.image, preserveAspectRatio: "none" }));

/** A plan of one stored map. */
export const mapPlan = (site, map, label) =>
  new Plan(map.bounds, { label }).layer("picture", picture(site)).layer("map", maps([map])).node;

function lineWithArrow(plan, ends) {
  const [[x1, y1], [x2, y2]] = ends.map((end) => plan.at(end));
  const turn = `translate(${(x1 + x2) / 2} ${(y1 + y2) / 2}) rotate(${(Math.atan2(y2 - y1, x2 - x1) * 180) / Math.PI})`;
  return [s("path.line", { d: plan.path(ends, false) }), s("path.line", { d: "M-5 -7l5 -6l5 6", transform: turn })];
}

export const exits = (plan, outline, allEnds) => allEnds.map((ends) => s("path.exit", { d: plan.path(traceExit(outline, ends), false) }));

export const shapes = (site) => (plan) => [
  ["area", "zone", "queue", "mask"].map((table) => site[table].map(({ outline }) => s(`path.${table}`, { d: plan.path(outline) }))),
  site.queue.map((queue) => exits(plan, queue.outline, listExits(queue))),
  site.line.map(({ ends, swapped }) => lineWithArrow(plan, swapped ? ends.toReversed() : ends)),
];

/** A name is left out where its shape is too small on the screen to hold it. */
export const labels = (site) => (plan) => [
  [...site.zone, ...site.queue, ...site.mask].map(({ name, outline, exit }) => {
    const [left, bottom, right, top] = boundsOf(outline, 0);
    return (right - left) * plan.scale > 6 * name.length + 24 && plan.text([(left + right) / 2, exit ? bottom : top], name, exit ? -6 : 15);
  }),
  site.line.map(({ name, ends }) => plan.scale > 12 && plan.text(ends[0][1] > ends[1][1] ? ends[0] : ends[1], name, -7)),
];

export const views = (cameras) => (plan) => cameras.filter((camera) => camera.pose).map((camera) => {
  const [x, y] = plan.at(camera.pose);
  return [
    s("path.view", { d: viewPath(plan, camera) }),
    s("path.camera", { d: "M11 0L-6 -7l3 7l-3 7z", transform: `translate(${x} ${y}) rotate(${-camera.pose[2]})` }, s("title", camera.name)),
  ];
});

/** Everything but the floor that these cameras see. */
export const unwatched = (site, cameras) => (plan) => {
  const [pattern, hatch] = hatching(), id = `${pattern.id}-mask`, all = { width: "100%", height: "100%" };
  const seen = cameras.map((camera) => s("path", { d: viewPath(plan, camera), "fill-rule": "evenodd" }));
  const masked = site.mask.map(({ outline }) => s("path", { d: plan.path(outline), fill: "#fff" }));
  return [pattern, s("mask", { id }, s("rect", { ...all, fill: "#fff" }), seen, masked),
    s("rect", { ...all, fill: hatch, opacity: 0.55, mask: `url(#${id})` })];
};

export const points = (places) => (plan) => {
  const r = Math.min(Math.max(0.17 * plan.scale, 3), 9);
  return places?.map((place) => plan.at(place)).map(([cx, cy]) => s("circle.person", { cx, cy, r }));
};
