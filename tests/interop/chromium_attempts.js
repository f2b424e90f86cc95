// Functions that with_chromium.py runs inside a page.

const TIMEOUT_MS = 60000;

// An attempt that hangs fails the test. It does not count as rejected.
const withTimeout = (description, promise) =>
  new Promise((resolve, reject) => {
    promise.then(resolve, reject);
    setTimeout(() => reject(new Error(`${description} timed out after ${TIMEOUT_MS} ms`)), TIMEOUT_MS);
  });

// Subscribes from ID 0. Returns the confirmation and `count` entries, or the messages received
// before the socket closed.
window.subscribeFromStart = ({ node, stream, token, count }) => {
  const query = token ? `?token=${token}` : "";
  const socket = new WebSocket(`${node.replace("http", "ws")}/v1/socket${query}`);
  const messages = [];
  socket.onopen = () => socket.send(JSON.stringify({ type: "subscribe", stream, from: "0" }));
  socket.onmessage = (event) => {
    const message = JSON.parse(event.data);
    if (message.type !== "heartbeat") messages.push(message);
    if (messages.length > count) socket.close();
  };
  return withTimeout("WebSocket", new Promise((resolve) => (socket.onclose = () => resolve(messages))));
};

const readFirstEvent = (url) =>
  new Promise((resolve) => {
    const source = new EventSource(url);
    source.onmessage = source.onerror = (event) => {
      source.close();
      resolve(event.data);
    };
  });

const fetchText = (url, options) =>
  fetch(url, options).then((response) => response.text()).catch(() => "");

// Tries to read and append to the stream "private". Returns the methods that could read it.
window.tryAccessMethods = async (node) => {
  const stream = `${node}/v1/streams/private`;
  const entry = JSON.stringify({ fields: { text: "planted" } });
  const postEntry = (options) => fetchText(`${stream}/entries`, { method: "POST", ...options });
  const attempts = {
    fetch: () => fetchText(`${stream}/entries`),
    "no-cors fetch": () => fetchText(`${stream}/entries`, { mode: "no-cors" }),
    EventSource: () => readFirstEvent(`${stream}/events?from=0`),
    WebSocket: () => window.subscribeFromStart({ node, stream: "private", count: 1 }).then(JSON.stringify),
    POST: () => postEntry({ body: entry, headers: { "Content-Type": "application/json" } }),
    "no-cors POST": () => postEntry({ body: entry, mode: "no-cors" }),
    // A RESP server that skipped the HTTP header lines would run this command.
    "no-cors command": () => postEntry({ body: "\r\nXADD private * text planted\r\n", mode: "no-cors" }),
  };
  const readableMethods = [];
  for (const [method, attempt] of Object.entries(attempts)) {
    const text = await withTimeout(`${method} on ${node}`, attempt());
    if (String(text).includes("for our eyes")) readableMethods.push(method);
  }
  return readableMethods;
};
