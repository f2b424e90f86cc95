// Polls the node that served the page, and stores the tab's credentials.

const AUTHORIZATION_KEY = "braid-authorization";
/** Exceeds the node's own request timeouts, whose errors are more specific. */
const REQUEST_TIMEOUT_MS = 20000;
const RETRY_INTERVAL_MS = 1000;

/** Emits `response` or `unreachable` for each request, and `unauthorized` on status 401. */
export const connectionEvents = new EventTarget();

export const isSignedIn = () => sessionStorage.getItem(AUTHORIZATION_KEY) !== null;
export const signOut = () => sessionStorage.removeItem(AUTHORIZATION_KEY);

export function signIn(user, password) {
  const bytes = new TextEncoder().encode(`${user || "default"}:${password}`);
  sessionStorage.setItem(AUTHORIZATION_KEY, `Basic ${btoa(String.fromCharCode(...bytes))}`);
}

export function buildQuery(parameters) {
  return new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== null));
}

async function fetchJson(route, parameters, signal) {
  const headers = isSignedIn() ? { authorization: sessionStorage.getItem(AUTHORIZATION_KEY) } : {};
  // With `omit`, status 401 does not open the browser's own password dialog.
  const options = { headers, signal, credentials: "omit" };
  const response = await fetch(`console/api/${route}?${buildQuery(parameters)}`, options);
  return { status: response.status, body: await response.json() };
}

/**
 * Polls `route` until `signal` aborts, one request at a time. `parameters` is called per request.
 * Returns a function that cancels the request in flight and sends a new one immediately.
 */
export function poll(
  signal,
  { route, parameters = () => ({}), intervalMs = 1000, onData, onError }
) {
  let [activeRequest, timer] = [null, null];
  const cancelRequest = () => {
    clearTimeout(timer);
    if (activeRequest) activeRequest.abort();
    activeRequest = null;
  };
  const sendRequest = async () => {
    cancelRequest();
    if (signal.aborted) return;
    const request = (activeRequest = new AbortController());
    timer = setTimeout(() => request.abort(), REQUEST_TIMEOUT_MS);
    const response = await fetchJson(route, parameters(), request.signal).catch(() => null);
    if (request !== activeRequest) return;
    clearTimeout(timer);
    timer = setTimeout(
      sendRequest,
      response && response.status === 200 ? intervalMs : RETRY_INTERVAL_MS
    );
    connectionEvents.dispatchEvent(new Event(response ? "response" : "unreachable"));
    if (!response) onError({ status: 0, message: "The node is not responding. Retrying…" });
    else if (response.status === 200) onData(response.body);
    else if (response.status === 401) connectionEvents.dispatchEvent(new Event("unauthorized"));
    else onError({ status: response.status, message: formatError(response.body.error) });
  };
  signal.addEventListener("abort", cancelRequest);
  sendRequest();
  return sendRequest;
}

function formatError(error) {
  const message = String(error).replace(/^[A-Z]{3,} /, "");
  return `${message.charAt(0).toUpperCase()}${message.slice(1)}.`;
}
