// Notices of the cameras whose missing frames leave stored figures provisional.

import { h } from "./dom.js";
import * as say from "./format.js";

const MAX_NAME_COUNT = 6;

function formatNames(names) {
  const hiddenCount = names.length - MAX_NAME_COUNT;
  return (
    names.slice(0, MAX_NAME_COUNT).join(", ") + (hiddenCount > 0 ? ` and ${hiddenCount} more` : "")
  );
}

/** Return one notice for all of `lateCameras`, or nothing if there are none. */
export function buildLateNotice(lateCameras) {
  if (lateCameras.length === 0) {
    return null;
  }
  const places = [...new Set(lateCameras.flatMap((camera) => camera.places))];
  const cameraNames = formatNames(lateCameras.map(({ name }) => say.camera(name)));
  const since = Math.min(...lateCameras.map((camera) => camera.since));
  return h(
    ".alert.provisional",
    h(
      "b",
      places.length > 0 ? `Provisional figures · ${formatNames(places)}` : "Provisional figures",
    ),
    h("span", `Frames from ${cameraNames} are late. Stored figures are revised when they arrive.`),
    h(
      "span.soft",
      `since ${say.isoDay(since) === say.today() ? say.clock(since) : say.moment(since)}`,
    ),
  );
}
