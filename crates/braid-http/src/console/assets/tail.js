// Shows a stream's newest entries as they arrive. A high-rate stream is sampled.

import { poll } from "./api.js";
import { createCard, renderEmptyState, html } from "./dom.js";
import { renderEncodedText } from "./format.js";

const MAX_ROWS = 200;
const POLL_INTERVAL_MS = 300;

/** `emptyState` is shown while `stream` has no entries. */
export function createTail(signal, { id, title, stream, emptyState }) {
  const pauseButton = html("button", { type: "button" }, "Pause");
  const tailCard = createCard(id, title, pauseButton);
  const rows = html("ol.tail");
  tailCard.root.append(rows);
  let [after, lineage, isPaused] = [null, null, false];
  pauseButton.onclick = () => {
    isPaused = !isPaused;
    pauseButton.textContent = isPaused ? "Resume" : "Pause";
  };

  const onData = (page) => {
    if (isPaused) return;
    const isReplaced = after !== null && page.lineage !== lineage;
    lineage = page.lineage;
    if (isReplaced) {
      after = null;
      rows.replaceChildren();
    } else if (page.entries.length > 0) {
      if (after !== null && page.hasSkipped)
        rows.prepend(html("li.skipped", "entries skipped to keep up"));
      page.entries.forEach((entry) => rows.prepend(renderRow(entry)));
      after = page.entries[page.entries.length - 1].id;
      while (rows.children.length > MAX_ROWS) rows.lastChild.remove();
    }
    tailCard.show(after === null && renderEmptyState(...emptyState));
  };
  poll(signal, {
    route: "tail",
    parameters: () => ({ ...stream, after }),
    intervalMs: POLL_INTERVAL_MS,
    onData,
    onError: tailCard.showError,
  });
  return tailCard.root;
}

function renderRow({ id, strings, hiddenFields }) {
  const fields = [];
  for (let index = 0; index < strings.length; index += 2) {
    fields.push(
      html(
        "span.field",
        html("b", renderEncodedText(strings[index])),
        " ",
        renderEncodedText(strings[index + 1])
      ),
      " "
    );
  }
  const hiddenNote = hiddenFields > 0 && html("span.muted", `and ${hiddenFields} more fields`);
  return html("li", html("span.id", id), html("span", fields, hiddenNote));
}
