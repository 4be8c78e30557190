// Step two: enrolling, aiming, placing and calibrating.
import { every, get, send } from "../api.js";
import { card, empty, h, pill, s, show, soft, table } from "../dom.js";
import { ask, button, confirmed, field, number, tell } from "../forms.js";
import * as say from "../format.js";
import { views } from "../layers.js";
import { statePill } from "../pages/health.js";
import { Plan } from "../plan.js";

const nodeOf = (camera) => camera.name.split("/")[0];

async function showCode({ code, seconds, port }, node, hasJoined) {
  const progress = soft("Waiting for the node…");
  const stop = every(1, async () => (await hasJoined()) && show(progress, pill("Enrolled", "good"), " Now run the node."));
  await tell(`On ${node}, run`, h("code.copy", `floorflow-edge enroll --hub tcp://${location.hostname}:${port} --code ${code}`),
    soft(`The code works once, within ${say.duration(seconds)}. If nodes know the hub by another name or address, put that in.`), progress);
  stop();
}

async function invite(replaced) {
  let invitation, name;
  const request = async ({ node }) => {
    invitation = await send("POST", "/setup/invitation", { node: (name = node ?? replaced), replaces: Boolean(replaced) });
  };
  const isWanted = await (replaced
    ? confirmed(`Replace ${replaced}?`, "The new box takes over its name, its cameras' places and its history. The old one is shut out once the new one has enrolled.", request, "Get a code")
    : ask("Enrol a node", field("Its name", "node", { required: true, maxlength: 80, placeholder: "gate-a" }), request, "Get a code"));
  if (!isWanted) return;
  const [{ id: asked }] = await get("/audit", { most: 1 });
  await showCode(invitation, name, async () => (await get("/audit", { most: 20 })).some(({ id, who }) => id > asked && who === `node ${name}`));
}

async function aim(camera) {
  const plan = new Plan([-6, -2.5, 6, 6], { label: "What the camera sees" }), caption = h("p");
  const rings = () => [2, 4, 6].map((metres) => [s("circle.zone", { cx: plan.at([0, 0])[0], cy: plan.at([0, 0])[1], r: metres * plan.scale }), plan.text([0, metres], `${metres} m`, 14)]);
  const turn = (on) => send("PUT", "/setup/aiming", { camera: camera.name, on });
  await turn(true);
  plan.layer("shapes", rings);
  const stop = every(0.7, async () => {
    const [cameras, health] = await Promise.all([get("/cameras"), get("/health")]);
    const [{ outline }, state] = [cameras, health.cameras].map((some) => some.find(({ name }) => name === camera.name));
    plan.layer("views", views([{ name: camera.name, outline, pose: [0, 0, 90] }]));
    show(caption, statePill(state), " ", state.state !== "aiming" ? "Waiting for the camera."
      : state.view ? `It sees ${say.amount(state.view, 1)} m² of floor.` : "It finds no floor; tilt it further down.");
  });
  await tell(`Aim ${say.camera(camera.name)}`, plan.node, caption,
    soft("The outline follows as you tilt it. It counts nothing until you close this, or for ten minutes. If you have turned or moved it, place it again."));
  stop();
  await turn(false);
}

async function place(camera, pen, byClicks) {
  const poseOf = ([from, to]) => [...from, Math.round((Math.atan2(to[1] - from[1], to[0] - from[0]) * 1800) / Math.PI) / 10];
  const preview = (places) => places.length === 2 && views([{ ...camera, pose: poseOf(places) }])(pen.plan);
  const clicks = byClicks && (await pen.pick(`Click below ${say.camera(camera.name)}, and then where it faces.`, { count: 2, preview }));
  if (byClicks && !clicks) return;
  const { name, x, y, heading, points } = camera.settings, pose = clicks ? poseOf(clicks) : [x, y, heading];
  await ask(`Place ${say.camera(camera.name)}`, [
    ["x, in metres", "y, in metres", "Heading, in degrees from the x axis"].map((label, n) => number(label, ["x", "y", "heading"][n], pose[n], { required: false })),
    soft("What you leave blank is for the walking calibration to find. Moving a camera by over a cell restarts the analysis; history and configuration names are kept."),
  ], (values) => send("PUT", "/setup/camera", { name, ...values, points: values.heading == null ? points : undefined }, { node: nodeOf(camera) }));
}

function renameCamera(camera) {
  const names = { node: nodeOf(camera), camera: camera.settings.name };
  return ask(`Rename ${say.camera(camera.name)}`, [
    field("Node", "node", { value: names.node, required: true, maxlength: 80 }),
    field("Camera", "camera", { value: names.camera, required: true, maxlength: 80 }),
    soft("Its place and history follow it. Nothing needs changing on the node."),
  ], async (values) => {
    for (const type of ["node", "camera"]) {
      const name = type === "node" ? names.node : `${names.node}/${names.camera}`, newName = values[type].trim();
      if (newName !== names[type]) await send("PUT", "/setup/name", { type, name, new_name: newName });
      names[type] = newName;
    }
  });
}

function cameraItem(camera, health, pen, reload) {
  const node = nodeOf(camera), then = (action) => () => action().then(reload);
  const remove = () => confirmed(`Remove node ${node}?`, "It is shut out at once. What it has counted is kept.", () => send("DELETE", "/setup/node", null, { name: node }));
  const [x, y, heading] = camera.pose ?? [], how = camera.settings.heading == null ? "by calibration" : "by hand";
  return h("article.item", h(".row", h("h3.grow", say.camera(camera.name)), health && statePill(health), !camera.pose && pill("not placed", "warn")),
    camera.pose && soft(`At ${say.amount(x, 2)}, ${say.amount(y, 2)}, facing ${say.amount(heading, 1)}°, ${how}`),
    h(".row", button("Aim", then(() => aim(camera))), button("Place", then(() => place(camera, pen, true)), camera.pose ? "" : "primary"),
      button("Numbers", then(() => place(camera, pen, false))), button("Rename", then(() => renameCamera(camera))),
      button("Replace", then(() => invite(node))), button("Remove", then(remove))));
}

function calibrationCard({ run, time, in_use: inUse }, cameras, reload) {
  const start = () => ask("Walking calibration", [
    h("p", "Walk in curves wherever two views overlap, or let ordinary traffic pass. One camera of each overlapping group must be placed by hand."),
    number("Seconds to watch", "seconds", 300, { min: 0, max: 1800, step: 1 }),
  ], (values) => send("POST", "/calibration", values), "Start").then(reload);
  const undo = () => confirmed("Go back to the calibration before?", "This one is forgotten.", () => send("POST", "/edits", { type: "rollback" }), "Go back").then(reload);
  const isBusy = ["watching", "fitting"].includes(run.state), centimetres = (metres) => `${say.amount(100 * metres, 1)} cm`;
  const isNeeded = cameras.some((camera) => camera.settings.heading == null);
  return card("Calibration", isBusy ? button("Call off", () => send("DELETE", "/calibration").then(reload))
    : [inUse && button("Go back", undo), isNeeded && button("Calibrate", start, "primary")],
  isBusy && h("p.prompt", run.until ? `Watching until ${say.clockSeconds(run.until)}. Walk now.` : "Fitting…"),
  run.problem && h("p.bad", `Nothing was changed: ${run.problem}.`),
  inUse ? [
    soft(`In use since ${say.moment(time)}. ${cameras.filter((camera) => camera.pose).length} of ${cameras.length} cameras are placed.`),
    table(["Cameras", "Residual", "Scatter", "Sightings"], inUse.residuals.map((pair) =>
      [pair.cameras.map(say.camera).join(" and "), centimetres(pair.metres), centimetres(pair.scatter), say.amount(pair.sightings)]), "No two cameras overlap."),
    inUse.advice.map((advice) => h("p.bad", `Not placed: ${advice}`)),
  ] : soft(isNeeded ? "It places cameras from people who walk where their views overlap." : "There is no camera left for it to place."));
}

export async function camerasStep({ cameras, pen, reload }) {
  const [health, calibration] = await Promise.all([get("/health"), get("/calibration")]);
  const states = new Map(health.cameras.map(({ name, state }) => [name, { state }]));
  const hasSeen = cameras.map((camera) => ({ ...camera, outline: camera.outline.length > 0 }));
  return [[hasSeen, [...states], calibration], () => [
    card("Cameras", button("Enrol a node", () => invite().then(reload), "primary"),
      cameras.length ? cameras.map((camera) => cameraItem(camera, states.get(camera.name), pen, reload)) : empty("No node is enrolled yet.")),
    cameras.length > 0 && calibrationCard(calibration, cameras, reload),
  ]];
}
