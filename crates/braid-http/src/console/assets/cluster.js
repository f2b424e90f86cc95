// Polls the status of nodes and shards in every view, and logs the changes.

import { poll } from "./api.js";
import { renderBadge, createCard, renderEmptyState, html, renderInto, renderTable } from "./dom.js";
import { formatTime, getColourClass, formatCount, renderNodeName } from "./format.js";
import { renderRing } from "./ring.js";

const MAX_CHANGES = 50;

/** Returns the cluster and change log cards, and also updates the `health` element. */
export function watchCluster(signal, health) {
  const subtitle = html("span.muted");
  const [cluster, log] = [
    createCard("cluster", "Cluster", subtitle),
    createCard("changes", "Changes"),
  ];
  let [previous, changes] = [null, []];
  const onData = (status) => {
    const newChanges = previous ? diffStatus(previous, status) : [];
    changes = [...newChanges.map((item) => [Date.now(), ...item]).reverse(), ...changes].slice(
      0,
      MAX_CHANGES
    );
    previous = status;
    cluster.root.hidden = log.root.hidden = false;
    renderInto(health, renderHealth(status));
    renderInto(
      subtitle,
      `Braid ${status.version}, seen from ${status.thisNode ? `node ${status.thisNode}` : "an edge"}`
    );
    const getNodeClass = (id) =>
      status.nodes.some((item) => item.id === id && item.reachable) ? getColourClass(id) : "down";
    cluster.show(
      html(
        "div.split",
        renderRing(status, getNodeClass),
        html("div", renderNodeTable(status), renderShardTable(status, getNodeClass))
      ),
      status.rebalancing && html("p.note", `Rebalancing: ${status.rebalancing}.`)
    );
    const renderChange = ([timestamp, tone, message]) =>
      html(`li.${tone}`, html("time", formatTime(timestamp)), message);
    log.show(
      changes.length > 0
        ? html("ol.changes", changes.map(renderChange))
        : renderEmptyState("No changes", "Node and leader changes will appear here.")
    );
  };
  const onError = (error) => {
    renderInto(health);
    // The stream list already reports a missing read permission.
    cluster.root.hidden = log.root.hidden = error.status === 403;
    cluster.showError(error);
  };
  poll(signal, { route: "cluster", onData, onError });
  return { cluster: cluster.root, changes: log.root };
}

function renderHealth({ nodes, shards }) {
  const downCount = nodes.filter((node) => !node.reachable).length;
  const leaderlessCount = shards.filter((shard) => shard.leader === null).length;
  if (leaderlessCount > 0)
    return renderBadge("bad", `${leaderlessCount} of ${shards.length} shards without a leader`);
  return downCount > 0
    ? renderBadge("warn", `${downCount} of ${nodes.length} nodes down`)
    : renderBadge("good", "Healthy");
}

function renderNodeTable({ nodes, shards }) {
  const renderRow = (node) => [
    renderNodeName(node.id),
    node.reachable
      ? renderBadge(
          node.state === "active" ? "good" : "warn",
          node.state === "active" ? "up" : node.state
        )
      : renderBadge("bad", "down"),
    html("span.muted", node.address, node.zone && ` · ${node.zone}`),
    shards.filter((shard) => shard.leader === node.id).length,
  ];
  return html(
    "div",
    { id: "nodes" },
    renderTable(["Node", "State", "Peer address", "#Leads"], nodes.map(renderRow))
  );
}

function renderShardTable({ shards }, getNodeClass) {
  const renderReplica = ({ node, lag }) =>
    html(
      `span.replica.${getNodeClass(node)}`,
      node,
      lag > 0 && html("small", ` −${formatCount(lag)}`)
    );
  const renderRow = (item) => [
    `s${item.id}`,
    renderNodeName(item.leader),
    item.replicas.map(renderReplica),
    item.term,
  ];
  return html(
    "div",
    { id: "shards" },
    renderTable(["Shard", "Leader", "Replicas and lag", "#Term"], shards.map(renderRow))
  );
}

/** Returns a pair of CSS class and message for each change. */
function diffStatus(previous, current) {
  const [changes, findById] = [[], (items, id) => items.find((item) => item.id === id)];
  for (const { id, reachable, state } of current.nodes) {
    const old = findById(previous.nodes, id);
    if (!old) changes.push(["good", `Node ${id} has joined`]);
    else if (reachable && !old.reachable) changes.push(["good", `Node ${id} is back`]);
    else if (old.reachable && !reachable) changes.push(["bad", `Node ${id} is down`]);
    else if (old.state !== state) changes.push(["warn", `Node ${id} is ${state}`]);
  }
  for (const { id } of previous.nodes.filter((node) => !findById(current.nodes, node.id))) {
    changes.push(["warn", `Node ${id} has left`]);
  }
  for (const { id, leader } of current.shards) {
    const old = findById(previous.shards, id);
    if (old && old.leader === leader) continue;
    changes.push(
      leader === null
        ? ["bad", `Shard ${id} has no leader`]
        : ["good", `Node ${leader} now leads shard ${id}`]
    );
  }
  return changes;
}
