// The overview: the cluster, and a page of streams with their throughput.

import { poll } from "./api.js";
import { Series, renderChart, renderSparkline, recordThroughput } from "./chart.js";
import {
  createCard,
  renderEmptyState,
  html,
  createPager,
  renderTable,
  renderTiles,
} from "./dom.js";
import { formatAge, formatCount, renderLink, formatRate, formatSize } from "./format.js";

const DATABASE_COUNT = 16;
const nameCollator = new Intl.Collator("en", { numeric: true });

// These outlive the view, so their state survives navigation to a stream and back.
const filter = html("input", {
  type: "search",
  placeholder: "Filter: text or a glob",
  "aria-label": "Filter",
});
const database = html(
  "select",
  { "aria-label": "Database" },
  Array.from({ length: DATABASE_COUNT }, (_, db) => html("option", { value: db }, `db ${db}`))
);
let total = new Series();

export function createOverview(signal, { cluster, changes }) {
  const pager = createPager(() => {
    total = new Series();
    refresh();
  });
  const streamsCard = createCard("streams", "Streams", pager.buttons, filter, database);
  const throughputCard = createCard(
    "traffic",
    "Throughput",
    html("span.muted", "of the streams listed below")
  );
  filter.oninput = database.onchange = () => pager.goToCursor(null);

  const onData = ({ streams, next }) => {
    // A request scans a bounded number of keys, so a selective filter can need several requests.
    if (streams.length === 0) pager.cursor = next;
    pager.setNextCursor(next);
    streams.sort((a, b) => nameCollator.compare(a.name, b.name));
    const db = database.value;
    const rates = streams.map((stream) => recordThroughput(db, stream));
    const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
    if (streams.length === 0 || rates.some((item) => item.latest !== null))
      total.add(sum(rates.map((item) => item.latest)));
    throughputCard.show(
      renderTiles([
        ["Added", formatRate(total.latest)],
        ["Entries", formatCount(sum(streams.map((item) => item.length)))],
        ["Size", formatSize(sum(streams.map((item) => item.bytes)))],
      ]),
      renderChart("Entries added per second", total)
    );
    const renderRow = (item, index) => [
      renderLink({ db, key: item.name }),
      renderSparkline(rates[index]),
      formatRate(rates[index].latest),
      formatCount(item.length),
      formatSize(item.bytes),
      item.partitions,
      formatCount(item.groups),
      formatAge(item.lastId),
    ];
    const headings = [
      "Name",
      "Last 30 s",
      "#Added",
      "#Entries",
      "#Size",
      "#Partitions",
      "#Groups",
      "#Last entry",
    ];
    streamsCard.show(
      streams.length > 0
        ? renderTable(headings, streams.map(renderRow))
        : renderNoStreams(next !== null)
    );
  };
  const refresh = poll(signal, {
    route: "streams",
    parameters: () => ({
      db: database.value,
      cursor: pager.cursor,
      pattern: buildPattern(filter.value),
    }),
    onData,
    onError: (error) => [streamsCard, throughputCard].forEach((item) => item.showError(error)),
  });
  return [
    html("div.columns", cluster, html("div.stack", throughputCard.root, changes)),
    streamsCard.root,
  ];
}

function buildPattern(filterText) {
  if (filterText === "") return null;
  return /[*?[]/.test(filterText) ? filterText : `*${filterText.replace(/\\/g, "\\\\")}*`;
}

function renderNoStreams(isSearching) {
  if (isSearching)
    return renderEmptyState("Searching…", "No key scanned so far is a matching stream.");
  if (filter.value !== "")
    return renderEmptyState("No stream matches", "Try another filter or database.");
  return renderEmptyState(
    "No streams yet",
    "Adding an entry creates one:",
    html("code", "redis-cli XADD events '*' hello world")
  );
}
