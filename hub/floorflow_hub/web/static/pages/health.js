import { every, get } from "../api.js";
import { card, h, pill, show, table, tile } from "../dom.js";
import * as say from "../format.js";
import { buildLateNotice } from "../late_cameras.js";
import { onNow } from "../pulse.js";

const BEHIND = 10, APART = 0.15; // Seconds of backlog, and metres between two cameras, worth showing.

export const statePill = ({ state }) => pill(state === "ok" ? "OK" : state, state === "ok" ? "good" : state === "aiming" ? "warn" : "bad");

function tiles({ cameras, disk, final_until: stored, last_analysis: analysed, analysis_problem: problem, last_backup: backedUp }) {
  const working = cameras.filter(({ state }) => state === "ok").length;
  return [
    tile("Cameras working", `${working} of ${cameras.length}`, "", working < cameras.length ? "bad" : ""),
    tile("Disk free", disk.is_writable ? say.bytes(disk.free) : "Cannot be written", `of ${say.bytes(disk.size)} · database ${say.bytes(disk.database)}`,
      !disk.is_writable || disk.free < disk.floor ? "bad" : ""),
    tile("Last period stored", say.ago(stored) ?? "None yet", stored && `Up to ${say.moment(stored)}`),
    tile("Last analysis", say.ago(analysed) ?? "None yet", problem ? `The latest failed: ${problem}` : analysed && say.moment(analysed), problem ? "bad" : ""),
    tile("Last backup", say.ago(backedUp) ?? "None yet", backedUp && `Verified, ${say.moment(backedUp)}`),
  ];
}

function cameraTable({ cameras, unplaced }, alerts) {
  const order = [...cameras].sort((a, b) => (a.state === "ok") - (b.state === "ok"));
  return table(["Camera", "State", "Rate", "Last frame", "Clock offset", "Backlog", "Sees", "Dropped", "Alerts"], order.map((camera) => [
    say.camera(camera.name), [statePill(camera), camera.slow_usb && pill("USB 2", "warn"), unplaced.includes(camera.name) && pill("not placed", "warn")],
    ...[
      camera.rate == null ? null : `${camera.rate.toFixed(1)} fps`, say.ago(camera.last_frame),
      camera.clock_offset == null ? null : `${say.amount(1000 * camera.clock_offset + 0)} ms`.replace(/^-0 /, "0 "),
      camera.backlog > BEHIND ? h("b.bad", say.duration(camera.backlog)) : say.duration(camera.backlog),
      camera.view == null ? null : `${say.amount(camera.view)} m²`,
    ].map((cell) => cell ?? "unknown"),
    say.amount(camera.dropped), alerts.filter(({ kind, place }) => kind === "camera" && place === camera.name).map(({ text }) => h("span.bad", text)),
  ]), "No node is enrolled.");
}

const SUBJECTS = { settings: "Settings file", hub: "Hub settings", certificate: "Certificate", disk: "Disk", backup: "Backup" };

function troubles({ problems, disagreements, refused, mqtt, webhooks, is_clock_doubted: isBehind }) {
  return [
    ...Object.entries(problems).map(([subject, text]) => [SUBJECTS[subject], text]),
    ...(isBehind ? [["The hub's clock", "It is before the newest frame. The nodes keep theirs until it is set."]] : []),
    ...disagreements.filter(({ metres }) => metres == null || metres > APART).map(({ cameras, metres }) =>
      [cameras.join(" and "), `They disagree ${metres == null ? "wholly" : `by ${say.amount(100 * metres)} cm`}; calibrate again.`]),
    ...Object.entries(refused).map(([node, causes]) => [`Node ${node}`, `Messages refused: ${Object.entries(causes).map(([cause, n]) => `${say.amount(n)} ${cause}`).join(", ")}`]),
    ...(mqtt?.problem ? [["MQTT", `The broker ${mqtt.problem}`]] : []),
    ...Object.entries(webhooks).filter(([, state]) => state.problem).map(([name, state]) => [`Webhook ${name}`, `${state.problem}; ${state.waiting} waiting`]),
  ];
}

export async function draw(main) {
  let alerts = [];
  onNow((now) => ({ alerts } = now));
  every(2, async () => {
    const health = await get("/health");
    show(main, health.late_cameras.length > 0 && h(".stack.tight.live", buildLateNotice(health.late_cameras)), h(".tiles.live", tiles(health)), card("Cameras", null, h(".live", cameraTable(health, alerts))),
      card("Other trouble", null, h(".live", table(["With", "What"], troubles(health), "None with the settings, calibration, nodes' messages or feeds."))));
  });
}
