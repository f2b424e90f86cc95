// Subscribes to a Braid stream, and fails over to the next node when a connection fails.

const HISTORY_COUNT = 100;
const RETRY_DELAY_MS = 500;
// A hung node raises no error, and EventSource hides heartbeats. Reconnecting loses no entry.
const IDLE_TIMEOUT_MS = 20000;

const waitBeforeRetry = () => new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));

// Fetches the stream's name, the nodes' addresses and a read-only token from the site.
async function openSession() {
  for (;;) {
    try {
      const response = await fetch("session", { method: "POST" });
      if (response.ok) return await response.json();
    } catch (error) {
      console.warn("cannot reach the site", error);
    }
    await waitBeforeRetry();
  }
}

// Reads from one node until it fails. Resolves to true if the node rejected the request.
function readEvents(url, { onOpen, onEntry, onGap }) {
  return new Promise((resolve) => {
    const source = new EventSource(url);
    let idleTimer;
    const closeSource = () => {
      resolve(source.readyState === EventSource.CLOSED);
      clearTimeout(idleTimer);
      // Otherwise EventSource would retry the same node indefinitely.
      source.close();
    };
    const resetIdleTimer = () => {
      clearTimeout(idleTimer);
      idleTimer = setTimeout(closeSource, IDLE_TIMEOUT_MS);
    };
    source.onopen = onOpen;
    source.onerror = closeSource;
    source.onmessage = (event) => {
      resetIdleTimer();
      onEntry(JSON.parse(event.data));
    };
    source.addEventListener("gap", (event) => onGap(JSON.parse(event.data)));
    resetIdleTimer();
  });
}

// Calls onEntry(id, fields) once for each entry, in order: first recent history, then live ones.
export async function subscribeToFeed({ onLive, onLost, onEntry, onGap }) {
  let session = await openSession();
  let lastId = null;
  // A random first node balances viewers across the nodes.
  for (let attempt = Math.floor(Math.random() * session.nodes.length); ; attempt++) {
    const { nodes, stream, token } = session;
    const nodeIndex = attempt % nodes.length;
    const query = new URLSearchParams(
      lastId ? { token, from: lastId } : { token, last: HISTORY_COUNT }
    );
    const url = `${nodes[nodeIndex]}/v1/streams/${encodeURIComponent(stream)}/events?${query}`;
    const isRejected = await readEvents(url, {
      onOpen: () => onLive(nodeIndex + 1),
      onEntry: ({ id, fields }) => {
        lastId = id;
        onEntry(id, Object.fromEntries(fields));
      },
      onGap: ({ through }) => {
        lastId = through;
        onGap();
      },
    });
    onLost(nodeIndex + 1);
    await waitBeforeRetry();
    // The token may have expired.
    if (isRejected) session = await openSession();
  }
}
