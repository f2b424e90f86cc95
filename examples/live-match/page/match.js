// Renders the match. Stream data is always inserted as text, never as HTML.

import { subscribeToFeed } from "./feed.js";

const MAX_ENTRIES = 1000;
const LABELS = new Map([["goal", "Goal"], ["card", "Yellow card"], ["advert", "Advert"]]);

const getElement = (id) => document.getElementById(id);

function renderEntry(id, { kind, minute, score, text }) {
  const item = getElement("entry").content.firstElementChild.cloneNode(true);
  Object.assign(item.dataset, { id, kind });
  item.querySelector(".minute").textContent = minute ? `${minute}′` : "";
  item.querySelector(".label").textContent = LABELS.get(kind) || "";
  item.querySelector(".text").textContent = text;
  const list = getElement("entries");
  list.prepend(item);
  if (list.children.length > MAX_ENTRIES) list.lastElementChild.remove();
  if (score) {
    getElement("score").textContent = score;
    getElement("minute").textContent = `${minute}′`;
  }
}

function setStatus(state, text) {
  getElement("status").className = state;
  getElement("status").textContent = text;
}

subscribeToFeed({
  onLive: (node) => setStatus("live", `Live from node ${node}`),
  onLost: (node) => setStatus("lost", `Lost node ${node}, trying the next…`),
  onEntry: renderEntry,
  onGap: () => renderEntry("", { kind: "gap", text: "Some commentary is no longer kept." }),
});
