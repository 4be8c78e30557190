import { every, get, send } from "../api.js";
import { card, empty, h, pill, showIfChanged, soft, table, toast } from "../dom.js";
import { ask, button, check, confirmed, field, number } from "../forms.js";

const newSecret = () => `whsec_${btoa(String.fromCharCode(...crypto.getRandomValues(new Uint8Array(24))))}`;

const brokerDialog = (mqtt = {}) => ask("MQTT broker", [
  field("Host", "host", { value: mqtt.host, required: true }),
  number("Port", "port", mqtt.port, { required: false, step: 1, placeholder: "1883, or 8883 with TLS" }), check("TLS", "tls", mqtt.tls),
  field("User name", "username", { value: mqtt.username, autocomplete: "off" }),
  field("Password", "password", { type: "password", autocomplete: "new-password", placeholder: mqtt.username && "unchanged" }),
  field("Topic", "topic", { value: mqtt.topic, placeholder: "floorflow/ and this hub's id" }),
  check("Announce to Home Assistant", "discovery", mqtt.discovery ?? true),
], (values) => send("PUT", "/setup/mqtt", { ...values, ca: values.tls ? mqtt.ca : undefined }));

const webhookDialog = () => ask("Add a webhook", [
  field("Name", "name", { required: true, maxlength: 80 }), field("Address", "url", { type: "url", required: true }),
  field("Signing secret", "secret", { value: newSecret(), required: true, minlength: 16 }),
  soft("Give the secret to the receiver now. It cannot be shown again."),
], (values) => send("POST", "/setup/webhook", values));

async function test(name) {
  toast("Sending a test…");
  const { problem } = await send("POST", "/setup/webhook/test", null, { name });
  toast(problem ? `The test failed: ${problem}.` : "The test was delivered.");
}

function cards({ mqtt, webhooks }, states, reload) {
  const remove = (what, path, query) => button("Remove", () =>
    confirmed(`Remove ${what}?`, "Nothing more is sent to it.", () => send("DELETE", path, null, query)).then(reload));
  const state = (problem, otherwise) => (problem ? pill(problem, "bad") : pill(otherwise, "good"));
  return [
    card("MQTT", [mqtt && remove("the broker", "/setup/mqtt"), button(mqtt ? "Change" : "Connect a broker", () => brokerDialog(mqtt ?? {}).then(reload), "primary")],
      mqtt ? h("p", h("b", mqtt.host), " ", state(states.mqtt?.problem, "connected")) : empty("No broker is set."),
      soft("People, waits, today's counts and open alerts. Feeds carry totals only, never points.")),
    card("Webhooks", button("Add a webhook", () => webhookDialog().then(reload), "primary"),
      table(["Name", "Address", "State", "Waiting", ""], Object.entries(webhooks).map(([name, url]) => [
        name, h("code", url), state(states.webhooks[name]?.problem, "OK"), states.webhooks[name]?.waiting,
        h(".row", button("Test", () => test(name)), remove(name, "/setup/webhook", { name })),
      ])), soft("Each alert is posted when it opens and when it closes, signed, and again for up to a day until it is taken.")),
    card("API and metrics", null, h("p", "Both take a token from ", h("a", { href: "/access" }, "Access"), ". The API is described in ",
      h("a", { href: "/api/v1/openapi.json" }, "OpenAPI"), ", and Prometheus can scrape ", h("a", { href: "/metrics" }, "/metrics"), ".")),
  ];
}

export async function draw(main) {
  async function reload() {
    const [feeds, { mqtt, webhooks }] = await Promise.all([get("/setup/feeds"), get("/health")]);
    showIfChanged(main, [feeds, mqtt, webhooks], () => cards(feeds, { mqtt, webhooks }, reload));
  }
  every(2, reload);
}
