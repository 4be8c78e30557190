import { get, me, send } from "../api.js";
import { card, empty, h, show, showIfChanged, soft, table } from "../dom.js";
import { ask, button, choice, confirmed, field, number, told } from "../forms.js";
import * as say from "../format.js";
import { onNow } from "../pulse.js";
import { alertRow } from "./now.js";

const FIGURES = { wait_minutes: "minutes' wait", people: "people", density: "people a square metre" };
const PAGE = 100;
const figureOf = (limit) => Object.keys(FIGURES).find((name) => limit[name] != null);

function limitDialog(site, limit) {
  const places = [...site.queue, ...site.zone].map(({ name }) => name).concat(site.area_names), figure = limit && figureOf(limit);
  return ask(limit ? "Change the limit" : "Add a limit", [
    field("Name", "name", { value: limit?.name, required: true, readonly: Boolean(limit), maxlength: 80 }),
    choice("Place", "place", places, limit?.place), number("Above", "above", limit?.[figure], { min: 0 }),
    choice("Of", "figure", Object.entries(FIGURES), figure ?? (site.queue.length ? "wait_minutes" : "people")),
    number("For, in seconds", "hold", limit?.hold ?? 60, { min: 0 }),
    soft("It opens after that long above the limit, and closes after that long below it."),
  ], ({ above, figure: chosen, ...rest }) => send(limit ? "PUT" : "POST", "/setup/alert", { ...rest, [chosen]: above }));
}

function limitsCard(site, reload) {
  const remove = ({ name }) => confirmed(`Remove ${name}?`, "Its past alerts are kept.", () => send("DELETE", "/setup/alert", null, { name }));
  return card("Limits", me.isAdmin && button("Add a limit", () => limitDialog(site).then(reload), "primary"),
    table(["Name", "Place", "Above", "For", ""], site.alert.map((limit) => [
      limit.name, limit.place, `${limit[figureOf(limit)]} ${FIGURES[figureOf(limit)]}`, say.duration(limit.hold),
      me.isAdmin && h(".row", button("Change", () => limitDialog(site, limit).then(reload)), button("Remove", () => remove(limit).then(reload))),
    ]), "No limit is set on waits, occupancy or density."),
    soft("A rare period, a lost camera, and a crowd that runs, turns back or stops always raise an alert."));
}

export async function draw(main, site) {
  const [open, limits, past] = [h(".stack.tight.live"), h(".stack"), h(".stack")];
  const reload = async () => show(limits, limitsCard(await get("/site"), reload));

  async function list(before) {
    const alerts = await get("/alerts", { before, most: PAGE });
    show(past, table(["Opened", "Lasted", "Alert", "Place", "Why it opened"], alerts.map(({ start, end, name, place, opening_text }) =>
      [h("time", say.moment(start)), end == null ? h("b.bad", "open") : say.duration(end - start), name, place, opening_text])),
    alerts.length === PAGE && h(".row", button("Earlier", () => list(alerts.at(-1).id))));
  }

  show(main, card("Open", null, open), show(limits, limitsCard(site, reload)), card("Log", null, past));
  let openIds;
  onNow(({ alerts }) => {
    const ids = alerts.map(({ id }) => id).join();
    if (ids !== openIds) told(list)();
    openIds = ids;
    showIfChanged(open, alerts, () => (alerts.length ? alerts.map(alertRow) : empty("No alert is open.")));
  });
}
