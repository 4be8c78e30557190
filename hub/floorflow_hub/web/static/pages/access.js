import { createAuditLog } from "../access/audit-log.js";
import { createSessionTable, formatLastUse } from "../access/sessions.js";
import { get, me, send } from "../api.js";
import { card, h, show, soft, table, toast } from "../dom.js";
import { ask, button, check, choice, confirmed, field, tell } from "../forms.js";
import * as say from "../format.js";

const password = (label, name, more) => field(label, name, { type: "password", minlength: 10, autocomplete: "new-password", required: true, ...more });

const rightsFields = (holder) => [
  field("Name", "name", { value: holder?.name, required: true, readonly: Boolean(holder), maxlength: 80, autocomplete: "off" }),
  choice("Role", "role", [["viewer", "Viewer: sees and exports figures"], ["admin", "Admin: also changes things"]], holder?.role),
  check("May see live points", "points", holder?.points), soft("A lone point is someone, so give that only to those who need it."),
];

const userDialog = (user) => ask(user ? "Change the user" : "Add a user",
  [rightsFields(user), password(user ? "New password, if any" : "Password, of 10 characters or more", "password", { required: !user })],
  (values) => send(user ? "PUT" : "POST", "/access/user", values));

async function tokenDialog() {
  let token;
  if (await ask("Make a token", rightsFields(), async (values) => ({ token } = await send("POST", "/access/token", values)))) {
    await tell("Copy the token now", h("code.copy", token), soft("It cannot be shown again. Send it as: Authorization: Bearer TOKEN"));
  }
}

const ownPassword = () => ask("Change my password",
  [password("Current password", "current", { autocomplete: "current-password" }), password("New password", "password")],
  (values) => send("PUT", "/access/password", values).then(() => toast("The password is changed.")));

function holders(kind, some, reload, more) {
  const remove = ({ name }) => confirmed(`Remove ${name}?`, "It stops working at once.", () => send("DELETE", `/access/${kind}`, null, { name }));
  const isToken = kind === "token";
  return h(".records", table(["Name", "Role", "Live points", ...(isToken ? ["Last used"] : []), ""], some.map((holder) => [
    holder.name, holder.role, holder.points ? "yes" : "no", ...(isToken ? [formatLastUse(holder.last_used, holder.last_address)] : []),
    h(".row", more?.(holder), button("Remove", () => remove(holder).then(reload)))])));
}

export async function draw(main) {
  const isUser = !me.name.startsWith("("), accounts = h(".stack"), auditLog = me.isAdmin && createAuditLog();

  async function reload() {
    const [sessions, access] = await Promise.all([get("/access/sessions"), me.isAdmin && get("/access"), auditLog && auditLog.reload()]);
    const expires = sessions.find(({ current }) => current)?.expires;
    show(accounts,
      card("You", isUser && button("Change my password", () => ownPassword().then(reload)),
        h("p", isUser ? `You are logged in as ${me.name}.`
          : `You came in by a link${expires ? `, and will be logged out on ${say.moment(expires)}` : ""}. Add a user for yourself.`)),
      access && h(".grid",
        card("Users", button("Add a user", () => userDialog().then(reload), "primary"),
          holders("user", access.users, reload, (user) => button("Change", () => userDialog(user).then((isSaved) => (isSaved && user.name === me.name ? location.reload() : reload()))))),
        card("API tokens", button("Make a token", () => tokenDialog().then(reload), "primary"), holders("token", access.tokens, reload))),
      card(me.isAdmin ? "Sessions" : "Your sessions", null, createSessionTable(sessions, reload)));
  }

  await reload();
  show(main, accounts, auditLog && auditLog.element);
}
