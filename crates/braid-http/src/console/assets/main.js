// Renders the view that the URL fragment selects, or the login form.

import { isSignedIn, connectionEvents, signIn, signOut } from "./api.js";
import { watchCluster } from "./cluster.js";
import { renderBadge, html, renderInto } from "./dom.js";
import { renderLink } from "./format.js";
import { createGroupView } from "./group.js";
import { createOverview } from "./overview.js";
import { createStreamView } from "./stream.js";

const THEME_KEY = "braid-theme";
/** Without a response within this timeout, the connection badge stops showing "Live". */
const STALE_TIMEOUT_MS = 4000;

const getElement = (id) => document.getElementById(id);
const login = getElement("login");
let [session, view, clusterCards, staleTimer] = [
  new AbortController(),
  new AbortController(),
  null,
  null,
];

function renderRoute() {
  view.abort();
  if (session.signal.aborted) return;
  view = new AbortController();
  const parameters = new URLSearchParams(location.hash.replace(/^[^?]*/, ""));
  const [db, key, group] = [
    parameters.get("db") || "0",
    parameters.get("key"),
    parameters.get("group"),
  ];
  const breadcrumbs = [
    key !== null && renderLink({ db, key }),
    key !== null && group !== null && renderLink({ db, key, group }),
  ];
  renderInto(
    getElement("trail"),
    breadcrumbs.map((breadcrumb) => breadcrumb && [html("span.muted", "/"), breadcrumb])
  );
  document.title = [
    ...breadcrumbs
      .filter(Boolean)
      .map((item) => item.textContent)
      .reverse(),
    "Braid",
  ].join(" · ");
  if (key === null)
    getElement("view").replaceChildren(...createOverview(view.signal, clusterCards));
  else if (group === null)
    getElement("view").replaceChildren(...createStreamView(view.signal, { db, key }));
  else getElement("view").replaceChildren(...createGroupView(view.signal, { db, key, group }));
}

function startSession() {
  session = new AbortController();
  login.hidden = true;
  getElement("sign-out").hidden = !isSignedIn();
  clusterCards = watchCluster(session.signal, getElement("health"));
  renderRoute();
}

function showLoginForm(errorMessage) {
  [session, view].forEach((item) => item.abort());
  clearTimeout(staleTimer);
  signOut();
  ["view", "health", "link"].forEach((id) => renderInto(getElement(id)));
  renderInto(getElement("refusal"), errorMessage);
  [getElement("sign-out").hidden, login.hidden] = [true, false];
  login.elements.password.focus();
}

function showConnectionState(tone, state) {
  clearTimeout(staleTimer);
  renderInto(getElement("link"), renderBadge(tone, state));
}

connectionEvents.addEventListener("response", () => {
  showConnectionState("live", "Live");
  staleTimer = setTimeout(() => showConnectionState("warn", "Waiting…"), STALE_TIMEOUT_MS);
});
connectionEvents.addEventListener("unreachable", () => showConnectionState("bad", "Reconnecting…"));
connectionEvents.addEventListener("unauthorized", () =>
  showLoginForm(isSignedIn() && "Wrong user name or password.")
);

login.onsubmit = (event) => {
  event.preventDefault();
  signIn(login.elements.user.value.trim(), login.elements.password.value);
  login.elements.password.value = "";
  startSession();
};
getElement("sign-out").onclick = () => showLoginForm(null);

const page = document.documentElement;
page.dataset.theme = localStorage.getItem(THEME_KEY) || "";
getElement("theme").onclick = () => {
  page.dataset.theme = getComputedStyle(page).colorScheme === "dark" ? "light" : "dark";
  localStorage.setItem(THEME_KEY, page.dataset.theme);
};

window.addEventListener("hashchange", renderRoute);
startSession();
