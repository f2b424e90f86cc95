// Time series of the last five minutes, and their charts.

import { html, svg } from "./dom.js";
import { formatTime, formatCompact } from "./format.js";

const RETENTION_MS = 300000;
const MIN_SPAN_MS = 30000;
const MAX_TRACKED_STREAMS = 300;

export class Series {
  constructor() {
    this.points = [];
  }

  add(value) {
    const timestamp = Date.now();
    this.points = this.points.filter((point) => point.timestamp > timestamp - RETENTION_MS);
    this.points.push({ timestamp, value });
  }

  get latest() {
    return this.points.length > 0 ? this.points[this.points.length - 1].value : null;
  }
}

/** Rate series by stream, in LRU order. They outlive a view, so the next view has a history. */
const rates = new Map();

/** Records a stream's count of added entries, and returns its series of entries per second. */
export function recordThroughput(db, stream) {
  const [name, timestamp] = [`${db} ${stream.name}`, performance.now()];
  const previous = rates.get(name) || { series: new Series(), timestamp, added: stream.added };
  if (rates.has(name) && timestamp - previous.timestamp < 500) return previous.series;
  if (timestamp > previous.timestamp)
    previous.series.add(
      (Math.max(0, stream.added - previous.added) * 1000) / (timestamp - previous.timestamp)
    );
  rates.delete(name);
  rates.set(name, { series: previous.series, timestamp, added: stream.added });
  if (rates.size > MAX_TRACKED_STREAMS) rates.delete(rates.keys().next().value);
  return previous.series;
}

/** Returns the line and the area under it, in a 100 by 100 box whose right edge is now. */
function renderPaths(points, spanMs, axisMax) {
  if (points.length === 0) return [];
  const now = Date.now();
  const coordinates = points.map(({ timestamp, value }) =>
    [100 - ((now - timestamp) * 100) / spanMs, 100 - (value * 100) / axisMax].map((coordinate) =>
      coordinate.toFixed(2)
    )
  );
  const line = `M${coordinates.join("L")}`;
  return [
    svg("path.area", { d: `${line}V100H${coordinates[0][0]}Z` }),
    svg("path.line", { d: line }),
  ];
}

const VIEW_BOX = { viewBox: "0 0 100 100", preserveAspectRatio: "none" };
const getMaxValue = (points) => Math.max(1, ...points.map((point) => point.value));

export function renderSparkline(series) {
  const points = series.points.filter((point) => point.timestamp > Date.now() - MIN_SPAN_MS);
  return svg(
    "svg.spark",
    VIEW_BOX,
    { "aria-hidden": true },
    renderPaths(points, MIN_SPAN_MS, getMaxValue(points) * 1.1)
  );
}

export function renderChart(label, { points }) {
  const [now, peak] = [Date.now(), getMaxValue(points)];
  const spanMs = Math.max(MIN_SPAN_MS, points.length > 0 ? now - points[0].timestamp : 0);
  const unit = 10 ** Math.floor(Math.log10(peak));
  const axisMax = unit * [2, 3, 4, 6, 8, 10].find((step) => step * unit >= peak);
  const grid = svg("path.grid", { d: "M0 0H100M0 50H100M0 100H100" });
  return html(
    "figure.chart",
    html(
      "div.values",
      [axisMax, axisMax / 2, 0].map((value) => html("span", formatCompact(value)))
    ),
    svg(
      "svg",
      VIEW_BOX,
      { role: "img", "aria-label": label },
      grid,
      renderPaths(points, spanMs, axisMax)
    ),
    html(
      "div.times",
      [1, 0.5, 0].map((fraction) => html("span", formatTime(now - fraction * spanMs)))
    )
  );
}
