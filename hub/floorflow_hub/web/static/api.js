// Talking to the hub.

const { csrf, user, role, points } = document.body.dataset;
export const me = { name: user, isAdmin: role === "admin", seesPoints: points === "1" };

export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  return `/api/v1${path}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
}

export async function send(method, path, body, query, seconds = 60) {
  const content = body == null || body instanceof Blob ? body : JSON.stringify(body);
  const options = { method, body: content, headers: { "x-csrf-token": csrf }, signal: AbortSignal.timeout(1000 * seconds) };
  const response = await fetch(address(path, query), options).catch(() => {
    throw new Error("The hub does not answer.");
  });
  if (response.status === 401) location.reload(); // The same address then gives the login page.
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({ error: "the hub failed; see its log" }));
    throw new Error(`${error[0].toUpperCase()}${error.slice(1)}.`);
  }
  return response.status === 204 ? null : response.json();
}

export const get = (path, query, seconds) => send("GET", path, null, query, seconds);

/** Text that changes with a site's settings, and not as periods are stored. */
export const settingsOf = (site) => JSON.stringify({ ...site, stored: null });

export async function figures(table, query) {
  const rows = [];
  for (let offset = 0; offset != null;) {
    const page = await get(`/figures/${table}`, { ...query, offset });
    rows.push(...page.rows);
    offset = page.next;
  }
  return rows;
}

/** Now and then again while the page can be seen. A failure leaves it to the next turn. */
export function every(seconds, work) {
  let timer, isWorking = false, isStopped = false;
  async function turn() {
    if (isWorking || isStopped) return;
    clearTimeout(timer);
    isWorking = true;
    try {
      if (!document.hidden) await work();
    } catch (error) {
      if (error.constructor !== Error) reportError(error);
    }
    isWorking = false;
    timer = setTimeout(turn, 1000 * seconds);
  }
  document.addEventListener("visibilitychange", turn);
  turn();
  return () => (isStopped = true);
}
