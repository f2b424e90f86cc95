// Draws the cluster: a ring of shards, each in its leader's colour and linked to that node.

import { svg } from "./dom.js";
import { getColourClass } from "./format.js";

const REPLICA_RADIUS = 66;
const SHARD_RADIUS = 92;
const NODE_RADIUS = 156;

/** `turn` is the angle as a fraction of a full circle, clockwise from the top. */
function getPoint(turn, radius) {
  const angle = 2 * Math.PI * turn;
  return [radius * Math.sin(angle), -radius * Math.cos(angle)].map((item) => item.toFixed(1));
}

function renderLabel(spec, [x, y], text) {
  return svg(`text.${spec}`, { x, y }, text);
}

/** Returns the SVG path from a shard to its leader, in the shorter direction around the ring. */
function buildLeaderPath(from, to, nodeRadius) {
  const rotation = ((to - from + 1.5) % 1) - 0.5;
  const [inner, outer] = [SHARD_RADIUS + 14, NODE_RADIUS - nodeRadius];
  const steps = Array.from({ length: 65 }, (_, index) => index / 64);
  // The slope is zero at both ends, so the path meets the ring and the node radially.
  const smoothStep = (step) => step ** 3 * (10 - 15 * step + 6 * step ** 2);
  return `M${steps.map((item) => getPoint(from + rotation * smoothStep(item), inner + (outer - inner) * item)).join("L")}`;
}

/** Renders a shard's arc, and one dot per replica inside it. */
function renderShard(shard, turn, width, getNodeClass) {
  const [start, middle, end] = [-1, 0, 1].map((side) =>
    getPoint(turn + side * (width / 2 - 0.005), SHARD_RADIUS)
  );
  const arcCommand = `A${SHARD_RADIUS} ${SHARD_RADIUS} 0 0 1`;
  const spacing = Math.min(0.03, width / (shard.replicas.length + 1));
  const dots = shard.replicas.map(({ node }, index) => {
    const [cx, cy] = getPoint(
      turn + (index - (shard.replicas.length - 1) / 2) * spacing,
      REPLICA_RADIUS
    );
    return svg(
      `circle.${getNodeClass(node)}`,
      { cx, cy, r: spacing * 140 },
      svg("title", `Replica on node ${node}`)
    );
  });
  const leader = shard.leader === null ? "no leader" : `led by node ${shard.leader}`;
  return svg(
    `g.shard.${getColourClass(shard.leader)}`,
    svg("title", `Shard ${shard.id}, ${leader}`),
    svg("path", { d: `M${start}${arcCommand} ${middle}${arcCommand} ${end}` }),
    width >= 1 / 20 && renderLabel("id", middle, `s${shard.id}`),
    dots
  );
}

/** `getNodeClass` returns the CSS class for a node ID. */
export function renderRing({ nodes, shards }, getNodeClass) {
  const turnsByNodeId = new Map(nodes.map((node, index) => [node.id, index / nodes.length]));
  const nodeRadius = Math.min(22, (2.6 * NODE_RADIUS) / nodes.length);
  // The first replica is the preferred leader, so this order puts each shard near that node.
  const sortedShards = [...shards].sort((a, b) => a.replicas[0].node - b.replicas[0].node);
  const arcs = sortedShards.map((shard, index) =>
    renderShard(shard, index / shards.length, 1 / shards.length, getNodeClass)
  );
  const leaderPaths = sortedShards.map(({ leader }, index) => {
    const d = turnsByNodeId.has(leader)
      ? buildLeaderPath(index / shards.length, turnsByNodeId.get(leader), nodeRadius)
      : "";
    return svg(`path.tie.${getColourClass(leader)}`, { d });
  });
  const nodeCircles = nodes.map((node) => {
    const [cx, cy] = getPoint(turnsByNodeId.get(node.id), NODE_RADIUS);
    return svg(
      `g.disc.${getNodeClass(node.id)}`,
      svg("title", `Node ${node.id}, ${node.reachable ? "up" : "down"}`),
      svg("circle", { cx, cy, r: nodeRadius }),
      renderLabel("id", [cx, cy], node.id)
    );
  });
  const ledShardCount = shards.filter((shard) => shard.leader !== null).length;
  return svg(
    "svg.ring",
    { viewBox: "-180 -180 360 360", role: "img", "aria-label": "Nodes, shards and their leaders" },
    [leaderPaths, arcs, nodeCircles].map((layer) => svg("g", layer)),
    renderLabel("total", [0, -8], `${ledShardCount}/${shards.length}`),
    renderLabel("caption", [0, 18], "shards led")
  );
}
