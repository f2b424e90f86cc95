// The consumer group view: its lag, consumers, pending entries and dead letters.

import { poll } from "./api.js";
import { Series, renderChart } from "./chart.js";
import {
  renderBadge,
  createCard,
  renderEmptyState,
  html,
  renderTable,
  renderTiles,
} from "./dom.js";
import { formatCount, formatDuration, formatLag, renderLink, renderEncodedText } from "./format.js";
import { createTail } from "./tail.js";

export function createGroupView(signal, selector) {
  const lagCard = createCard("backlog", "Lag", html("span.muted", "entries not yet delivered"));
  const consumersCard = createCard(
    "consumers",
    "Consumers",
    html("span.muted", "up to 50, most pending first")
  );
  const pendingCard = createCard(
    "pending",
    "Pending entries",
    html("span.muted", "up to 50, oldest first")
  );
  const [series, deadLetterTail] = [new Series(), createDeadLetterTail(signal)];
  const onData = ({ group, consumers, pending }) => {
    series.add(group.lag);
    lagCard.show(
      renderTiles([
        ["Lag", formatLag(group)],
        ["Pending", formatCount(group.pending)],
        ["Consumers", formatCount(group.consumers)],
      ]),
      renderChart("Lag in entries", series)
    );
    const renderConsumerRow = (item) => [
      renderEncodedText(item.name),
      formatCount(item.pending),
      formatDuration(item.idleMs),
    ];
    consumersCard.show(
      consumers.length > 0
        ? renderTable(["Name", "#Pending", "#Idle"], consumers.map(renderConsumerRow))
        : renderEmptyState("No consumers", "One appears with its first XREADGROUP.")
    );
    const renderPendingRow = (item) => [
      html("span.id", item.id),
      item.idleMs < 0 ? renderBadge("warn", "released") : renderEncodedText(item.consumer),
      item.idleMs < 0 ? "–" : formatDuration(item.idleMs),
      formatCount(item.deliveries),
    ];
    pendingCard.show(
      pending.length > 0
        ? renderTable(["ID", "Consumer", "#Idle", "#Deliveries"], pending.map(renderPendingRow))
        : renderEmptyState(
            "Nothing is pending",
            "Every entry that was delivered has been acknowledged."
          )
    );
    deadLetterTail.setStream(group.deadLetter);
  };
  const onError = (error) =>
    [lagCard, consumersCard, pendingCard].forEach((item) => item.showError(error));
  poll(signal, { route: "group", parameters: () => selector, onData, onError });
  return [
    html("div.columns", lagCard.root, consumersCard.root),
    pendingCard.root,
    deadLetterTail.root,
  ];
}

/** Tails the group's dead-letter stream, and switches when the policy names another stream. */
function createDeadLetterTail(signal) {
  const root = html("div");
  let [currentStream, controller] = [undefined, new AbortController()];
  signal.addEventListener("abort", () => controller.abort());
  const setStream = (stream) => {
    if (JSON.stringify(stream) === currentStream) return;
    controller.abort();
    [currentStream, controller] = [JSON.stringify(stream), new AbortController()];
    if (stream) {
      const [title, emptyState] = [
        ["Dead letters in ", renderLink(stream)],
        ["No dead letters", "No entry has reached the delivery limit."],
      ];
      root.replaceChildren(
        createTail(controller.signal, { id: "letters", title, stream, emptyState })
      );
    } else {
      const placeholder = createCard("letters", "Dead letters");
      placeholder.show(
        renderEmptyState(
          "No dead-letter stream",
          "BRAID.GROUP sets one, with MAX-DELIVERIES and DEAD-LETTER."
        )
      );
      root.replaceChildren(placeholder.root);
    }
  };
  return { root, setStream };
}
