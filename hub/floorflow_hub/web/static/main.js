import { every, get, send, settingsOf } from "./api.js";
import { empty, show } from "./dom.js";
import { told } from "./forms.js";
import { useZone } from "./format.js";
import { startPulse } from "./pulse.js";

const { page } = document.body.dataset;
const main = document.querySelector("main");

document.getElementById("log-out").onclick = told(async () => {
  await send("POST", "/access/logout");
  location.assign("/login");
});

try {
  const prepared = get("/site").then((site) => {
    useZone(site.timezone);
    return startPulse().then(() => site);
  });
  const [site, { draw, followsSettings }] = await Promise.all([prepared, import(`./pages/${page}.js`)]);
  await draw(main, site);
  main.dataset.ready = "";
  // A screen that stays on for months must show the lines and queues that there are now.
  if (followsSettings) every(20, async () => settingsOf(await get("/site")) !== settingsOf(site) && location.reload());
} catch (error) {
  show(main, empty(`${error.message} Trying again shortly.`));
  every(5, async () => performance.now() > 5000 && (await get("/site")) && location.reload());
  throw error;
}
