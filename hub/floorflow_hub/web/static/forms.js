// Buttons, fields and dialogs. What the hub refuses is shown in its own words.
import { h, show, toast } from "./dom.js";

export const told = (action) => async (...values) => {
  try {
    await action(...values);
  } catch (error) {
    toast(error.message);
  }
};

export const button = (text, action, kind = "") =>
  h(`button.${kind}`, { type: "button", onclick: told(action) }, text);

export const field = (label, name, attributes = {}) => h("label", label, h("input", { name, ...attributes }));
export const number = (label, name, value, more = {}) =>
  field(label, name, { type: "number", step: "any", required: true, value, ...more });
export const check = (label, name, checked, more = {}) =>
  h("label.check", h("input", { type: "checkbox", name, checked, ...more }), label);
export const lines = (label, name, text, more = {}) => h("label", label, h("textarea", { name, rows: 4, ...more }, text));

/** Each option is a value, or a value and its text. */
export const choice = (label, name, options, chosen) =>
  h("label", label, h("select", { name, "aria-label": label }, options.map((option) => {
    const [value, text] = Array.isArray(option) ? option : [option, option];
    return h("option", { value, selected: value === chosen }, text);
  })));

export const areaChoice = ({ area_names: names }) =>
  (names.length > 1 ? choice("Area", "area", names) : h("input", { type: "hidden", name: "area", value: names[0] }));

/** A blank field is undefined, so JSON leaves it out. */
function valuesOf(form) {
  const valueOf = ({ type, checked, value }) =>
    type === "checkbox" ? checked : value === "" ? undefined : type === "number" ? Number(value) : value;
  return Object.fromEntries([...form.querySelectorAll("[name]")].map((input) => [input.name, valueOf(input)]));
}

/** Fields that redraw something whenever one changes. */
export function controls(fields, draw) {
  const redraw = told(() => form.checkValidity() && draw(valuesOf(form)));
  const form = h("form.row.fields", { onchange: redraw, onsubmit: (event) => event.preventDefault() }, fields);
  redraw();
  return form;
}

/** Resolves to true once `submit` has succeeded, or to false if it is closed. */
export function ask(title, fields, submit, verb = "Save") {
  const problem = h("p.bad", { role: "alert" });
  const go = submit && h("button.primary", verb);
  const form = h("form.stack", h("h2", title), fields, problem,
    h(".row", button(submit ? "Cancel" : "Close", () => dialog.close()), go));
  const dialog = document.body.appendChild(h("dialog", form));
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    go.disabled = true;
    try {
      await submit(valuesOf(form));
      dialog.close("done");
    } catch (error) {
      show(problem, error.message);
    }
    go.disabled = false;
  });
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => {
    dialog.remove();
    resolve(dialog.returnValue === "done");
  }));
}

export const confirmed = (question, consequence, action, verb = "Remove") =>
  ask(question, h("p", consequence), action, verb);

export const tell = (title, ...body) => ask(title, body);
