// Formats numbers, times and names for display.

import { buildQuery } from "./api.js";
import { html } from "./dom.js";

const COUNT_FORMAT = new Intl.NumberFormat("en");
const COMPACT_FORMAT = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumSignificantDigits: 3,
});
const TIME_FORMAT = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DAY_MS = 86400000;

export const formatCount = (number) => COUNT_FORMAT.format(number);
export const formatCompact = (number) => COMPACT_FORMAT.format(Math.round(number * 10) / 10);
export const formatTime = (ms) => TIME_FORMAT.format(ms);
export const formatRate = (perSecond) =>
  perSecond === null ? "–" : `${formatCompact(perSecond)}/s`;
export const formatLag = (group) => `${group.isLagExact ? "" : "≥ "}${formatCount(group.lag)}`;

export function formatSize(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power && 1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function formatDuration(ms) {
  const units = [
    [DAY_MS, "d"],
    [3600000, "h"],
    [60000, "min"],
    [1000, "s"],
  ];
  const [unitMs, unit] = units.find(([threshold]) => ms >= threshold) || [1, "ms"];
  return `${Math.floor(ms / unitMs)} ${unit}`;
}

/** Formats an entry's age, or returns `id` if it is not a plausible timestamp. */
export function formatAge(id) {
  if (id === null) return "–";
  const ms = Date.now() - parseInt(id, 10);
  if (ms < -DAY_MS || ms > 3650 * DAY_MS) return id;
  return ms < 2000 ? "just now" : `${formatDuration(ms)} ago`;
}

/** The node encodes `%`, `\` and unprintable bytes as `%XX`. Unprintable bytes are highlighted. */
export function renderEncodedText(encoded) {
  const parts = encoded.split(/((?:%(?!25|5C)[0-9A-F]{2})+)/);
  const rendered = parts.map((part, index) =>
    index % 2 === 0
      ? part.replace(/%25|%5C/g, decodeURIComponent)
      : html("span.escape", part.replace(/%0A/g, "\\n").replace(/%/g, "\\x"))
  );
  return html("bdi", encoded === "" ? html("span.escape", '""') : rendered);
}

/** Links to a stream's view, or to a consumer group's view if `group` is set. */
export function renderLink({ db, key, group = null }) {
  return html(
    "a.name",
    { href: `#/?${buildQuery({ db, key, group })}` },
    renderEncodedText(group === null ? key : group)
  );
}

/** Returns the CSS class that sets the colour of `node`. */
export const getColourClass = (node) => (node === null ? "nobody" : `colour-${(node + 7) % 8}`);

export const renderNodeName = (node) =>
  html(`span.node.${getColourClass(node)}`, node === null ? "none" : `node ${node}`);
