// The present, once a second, and how fresh it is: live, unknown, or stale because the hub is away.
import { every, get } from "./api.js";
import { show } from "./dom.js";
import { clockSeconds, hubTime, setHubTime } from "./format.js";

const PATIENCE = 4; // seconds
const listeners = [];
let latest;

export function onNow(listener) {
  listeners.push(listener);
  if (latest) listener(latest);
}

function tell(text, tone) {
  const pill = document.getElementById("freshness");
  if (pill.textContent !== text) show(pill, text).className = `pill ${tone}`;
  document.body.classList.toggle("stale", tone === "bad");
}

async function beat() {
  try {
    latest = await get("/now", {}, PATIENCE);
  } catch {
    tell(`Stale: no answer from the hub${latest ? ` since ${clockSeconds(latest.hub_time)}` : ""}`, "bad");
    return;
  }
  setHubTime(latest.hub_time);
  show(document.getElementById("clock"), clockSeconds(hubTime()));
  if (latest.time && latest.watching.length) tell("Live", "good");
  else tell("No camera is live", "warn");
  show(document.getElementById("open-alerts"), latest.alerts.length).hidden = !latest.alerts.length;
  for (const listener of listeners) listener(latest);
}

/** Resolves after the first beat, when the hub's time is known. */
export function startPulse() {
  // A page that was hidden has not been asking, so it is stale until it has.
  document.addEventListener("visibilitychange", () => tell("Stale: catching up", "bad"));
  return new Promise((resolve) => every(1, () => beat().finally(resolve)));
}
