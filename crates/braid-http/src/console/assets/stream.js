// The stream view: its throughput, partitions and groups, and a live tail.

import { poll } from "./api.js";
import { renderChart, recordThroughput } from "./chart.js";
import {
  createCard,
  renderEmptyState,
  html,
  createPager,
  renderTable,
  renderTiles,
} from "./dom.js";
import {
  formatAge,
  getColourClass,
  formatCount,
  formatLag,
  renderLink,
  renderNodeName,
  formatRate,
  formatSize,
} from "./format.js";
import { createTail } from "./tail.js";

export function createStreamView(signal, selector) {
  const [throughputCard, partitionsCard] = [
    createCard("traffic", "Throughput"),
    createCard("partitions", "Partitions"),
  ];
  const onData = ({ stream, partitions }) => {
    const series = recordThroughput(selector.db, stream);
    throughputCard.show(
      renderTiles([
        ["Added", formatRate(series.latest)],
        ["Entries", formatCount(stream.length)],
        ["Size", formatSize(stream.bytes)],
        ["Oldest entry", formatAge(stream.firstId)],
      ]),
      renderChart("Entries added per second", series)
    );
    const renderRow = (item) => [
      item.partition,
      `s${item.shard}`,
      renderNodeName(item.leader),
      html(`progress.${getColourClass(item.leader)}`, {
        value: item.entries,
        max: Math.max(1, stream.length),
      }),
      formatCount(item.entries),
      formatSize(item.bytes),
    ];
    partitionsCard.show(
      renderTable(
        ["No.", "Shard", "Leader", "Share", "#Entries", "#Size"],
        partitions.map(renderRow)
      )
    );
  };
  const onError = (error) =>
    [throughputCard, partitionsCard].forEach((item) => item.showError(error));
  poll(signal, { route: "stream", parameters: () => selector, onData, onError });
  const emptyState = ["No entries", "New ones will appear here as they are added."];
  return [
    html("div.columns", throughputCard.root, partitionsCard.root),
    createGroupList(signal, selector),
    createTail(signal, { id: "tail", title: "Live tail", stream: selector, emptyState }),
  ];
}

function createGroupList(signal, selector) {
  const pager = createPager(() => refresh());
  const groupsCard = createCard("groups", "Groups", pager.buttons);
  const renderRow = (item) => [
    renderLink({ ...selector, group: item.name }),
    formatLag(item),
    formatCount(item.pending),
    formatCount(item.consumers),
    html("span.id", item.lastDelivered),
    item.deadLetter ? renderLink(item.deadLetter) : "–",
  ];
  const onData = ({ groups, next }) => {
    pager.setNextCursor(next);
    const headings = ["Name", "#Lag", "#Pending", "#Consumers", "Last delivered", "Dead letters"];
    groupsCard.show(
      groups.length > 0
        ? renderTable(headings, groups.map(renderRow))
        : renderEmptyState(
            "No groups",
            "XGROUP CREATE creates one, to distribute entries among consumers."
          )
    );
  };
  const parameters = () => ({ ...selector, after: pager.cursor });
  const refresh = poll(signal, {
    route: "groups",
    parameters,
    onData,
    onError: groupsCard.showError,
  });
  return groupsCard.root;
}
