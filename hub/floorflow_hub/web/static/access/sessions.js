// The table of sessions on the Access page.

import { send } from "../api.js";
import { h, pill, table } from "../dom.js";
import * as format from "../format.js";
import { button, confirmed } from "../forms.js";

const LINK_USER_NAME = "(link)";
const MAX_INITIAL_ROW_COUNT = 10;

/** Describe the last use of a token or session. The hub records it once a minute. */
export function formatLastUse(time, address) {
  if (time == null) return "No use recorded";
  const age = format.hubTime() - time < 60 ? "Just now" : format.ago(time);
  return address ? `${age}, from ${address}` : age;
}

function confirmRevocation({ id, name, current }) {
  const consequence =
    name === LINK_USER_NAME
      ? "The link stops working, and every login made with it ends at once."
      : `${current ? "You are" : `${name} is`} logged out of that browser at once.`;
  const revoke = () => send("DELETE", "/access/session", null, { id });
  return confirmed("Revoke this session?", consequence, revoke, "Revoke");
}

/** Create the table of `sessions`. `reload` is called after a revocation. */
export function createSessionTable(sessions, reload, maxRowCount = MAX_INITIAL_ROW_COUNT) {
  const rows = sessions.slice(0, maxRowCount).map((session) => [
    [
      session.name === LINK_USER_NAME ? "Login link" : session.name,
      session.current && pill("This browser", "good"),
    ],
    session.started == null ? "Not recorded" : format.moment(session.started),
    formatLastUse(session.last_used, session.address),
    `${format.moment(session.expires)}${session.sliding ? ", unless used again" : ""}`,
    h(
      ".row",
      button("Revoke", () => confirmRevocation(session).then(reload)),
    ),
  ]);
  const showAll = () => element.replaceWith(createSessionTable(sessions, reload, Infinity));
  const element = h(
    ".records.stack",
    table(["Who", "Logged in", "Last used", "Ends", ""], rows),
    rows.length < sessions.length && h(".row", button(`Show all ${sessions.length}`, showAll)),
  );
  return element;
}
