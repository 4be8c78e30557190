// The audit log on the Access page, with its search, filters and download.

import { address, get } from "../api.js";
import { card, empty, h, show, soft, table } from "../dom.js";
import * as format from "../format.js";
import { button, choice, field } from "../forms.js";

const PAGE_ROW_COUNT = 50;
const SEARCH_DELAY_MILLISECONDS = 250;

/** Return the API's query for the filter form. The form's last day is inclusive. */
function readQuery(form) {
  const values = [...new FormData(form)].filter(([, value]) => value);
  const query = Object.fromEntries(values);
  return { ...query, end: query.end && format.daysAfter(query.end, 1) };
}

/** Replace the options of a filter's `select` element, keeping its first option and its value. */
function updateOptions(select, values) {
  const selected = select.value;
  show(
    select,
    select.options[0],
    values.map((value) => h("option", { value }, value)),
  );
  select.value = values.includes(selected) ? selected : "";
}

function createEntryTable(entries) {
  const rows = entries.map((entry) => [
    h("time", `${format.isoDay(entry.time)} ${format.clockSeconds(entry.time)}`),
    entry.who,
    entry.address,
    entry.action,
    entry.summary,
  ]);
  return table(["When", "Who", "From", "What", "Detail"], rows, "No entry matches.");
}

/** Create the audit log's card. Returns its `element`, and `reload`, which fetches its content. */
export function createAuditLog() {
  const results = h(".records.stack");
  const downloadLink = h("a.button", { download: "audit.csv" }, "Download CSV");
  const dateLimits = { type: "date", min: "2000-01-01", max: "2099-12-31" };
  let searchTimer;
  let latestRequest;

  /** Show `shownEntries` and the page that follows them, unless a newer request has begun. */
  async function loadPage(shownEntries = []) {
    if (!form.checkValidity()) return;
    const query = readQuery(form);
    downloadLink.href = address("/audit/export", query);
    const request = get("/audit", {
      ...query,
      before: shownEntries.at(-1)?.id,
      most: PAGE_ROW_COUNT + 1,
    });
    latestRequest = request;
    const content = await request.then(
      (page) => {
        const entries = [...shownEntries, ...page.slice(0, PAGE_ROW_COUNT)];
        const earlierButton = button("Earlier", () => loadPage(entries));
        return [
          createEntryTable(entries),
          page.length > PAGE_ROW_COUNT && h(".row", earlierButton),
        ];
      },
      (error) => empty(error.message),
    );
    if (request === latestRequest) show(results, content);
  }

  function scheduleSearch() {
    clearTimeout(searchTimer);
    searchTimer = setTimeout(loadPage, SEARCH_DELAY_MILLISECONDS);
  }

  const form = h(
    "form.row.fields",
    { oninput: scheduleSearch, onsubmit: (event) => event.preventDefault() },
    field("Search", "search", { type: "search", maxlength: 200, autocomplete: "off" }),
    choice("Who", "who", [["", "Anyone"]]),
    choice("What", "action", [["", "Anything"]]),
    field("First day", "start", dateLimits),
    field("Last day", "end", dateLimits),
  );

  async function reload() {
    const [filters] = await Promise.all([get("/audit/filters"), loadPage()]);
    for (const name of ["who", "action"])
      updateOptions(form.querySelector(`[name=${name}]`), filters[name]);
  }

  const element = card(
    "Audit log",
    downloadLink,
    soft("Logins, changes and exports. A token's reads of one kind share one entry a day."),
    form,
    results,
  );
  element.classList.add("audit");
  return { element, reload };
}
