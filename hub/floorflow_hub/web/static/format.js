// Numbers and times as people read them. Times are the site's, whatever the browser's zone or clock.

let formats, ahead = 0;

export function useZone(timeZone) {
  const of = (options, locale = "en-GB") => new Intl.DateTimeFormat(locale, { timeZone, hourCycle: "h23", ...options });
  const minutes = { hour: "2-digit", minute: "2-digit" };
  formats = {
    clock: of(minutes),
    seconds: of({ ...minutes, second: "2-digit" }),
    day: of({ weekday: "short", day: "numeric", month: "short" }),
    date: of({ day: "numeric", month: "short" }),
    iso: of({ year: "numeric", month: "2-digit", day: "2-digit" }, "sv-SE"),
  };
}

export const setHubTime = (seconds) => (ahead = seconds - Date.now() / 1000);
export const hubTime = () => Math.floor(Date.now() / 1000 + ahead);

/** The API gives times as UTC seconds, or as ISO 8601 in tables. */
export const secondsOf = (time) => (typeof time === "string" ? Date.parse(time) / 1000 : time);
const as = (format) => (time) => formats[format].format(1000 * secondsOf(time));
export const [clock, clockSeconds, day, date, isoDay] = ["clock", "seconds", "day", "date", "iso"].map(as);
export const moment = (time) => `${day(time)}, ${clock(time)}`;
export const today = () => isoDay(hubTime());
export const lastStoredDay = ({ stored }) => (stored ? isoDay(stored[1] - 1) : today());
export const daysAfter = (iso, days) => new Date(Date.parse(iso) + days * 864e5).toISOString().slice(0, 10);

const known = (format) => (value, ...rest) => (value == null ? null : format(value, ...rest));
export const amount = known((value, digits = 0) => value.toLocaleString("en-GB", { maximumFractionDigits: digits }));
export const percent = known((share, digits = 0) => `${amount(100 * share, digits)}%`);
export const people = known((count) => `${amount(count, 1)} ${count === 1 ? "person" : "people"}`);
export const bytes = known((size) => (size < 1e9 ? `${amount(size / 1e6)} MB` : `${amount(size / 1e9, 1)} GB`));
export const duration = known((seconds) => {
  const [size, unit] = seconds < 60 ? [1, "s"] : seconds < 7200 ? [60, "min"] : seconds < 172800 ? [3600, "h"] : [86400, "days"];
  return `${amount(seconds / size, size > 1 && seconds < 10 * size ? 1 : 0)} ${unit}`;
});
export const ago = known((time) => `${duration(Math.max(0, hubTime() - time))} ago`);
export const wait = known((seconds, atLeast) => `${atLeast ? "≥ " : ""}${duration(seconds)}`);
export const WITHHELD_REASON = "It rests on fewer than five people, so it needs the live-points permission.";
export const partly = (coverage) => (coverage > 0 && coverage < 0.95 ? ` · ${percent(coverage)} watched` : "");

/** "gate-a/gate-a" is just "gate-a". */
export const camera = (name) => [...new Set(name.split("/"))].join("/");

const STATUSES = { rare: "Rare", quiet: "Quiet", "no-data": "No data", unjudged: "Not yet analysed", regular: "Regular" };
export const configurationName = ({ status, pattern, name }, word = "Configuration") => (pattern ? name ?? `${word} ${pattern}` : STATUSES[status]);
export const colourOf = ({ status, pattern }) =>
  `var(--${pattern ? `c${pattern % 12}` : status === "rare" ? "bad" : status === "quiet" ? "quiet" : "faint"})`;
