//! Renders throughput, latency and leaders as SVG charts on one time axis, with the faults marked.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use braid_checker::Action;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::render_each;
use crate::failover::measurements::to_milliseconds;
use crate::failover::status_poller::LeaderTerm;
use crate::failover::summary::{RunSummary, format_duration, format_thousands};
use crate::svg::{escape_html, make_text_style, render_svg};

const CHART_WIDTH: u32 = 1100;
const PLOT_HEIGHT: u32 = 120;
const ROW_HEIGHT: u32 = 22;
/// The height of the fault numbers above a plot, and of the time labels below it.
const LABEL_HEIGHT: u32 = 22;
const FONT_SIZE: u32 = 14;
const MAX_POINT_COUNT: f64 = 300.0;
/// The maximum number of faults that are labeled with their number.
const MAX_FAULT_LABELS: usize = 30;

// Each color must be legible on both the light and the dark background.
const LABEL_COLOR: RGBColor = RGBColor(0x78, 0x84, 0x95);
const GRID_COLOR: RGBAColor = RGBAColor(0x78, 0x84, 0x95, 0.25);
const WRITE_COLOR: RGBColor = RGBColor(0x2f, 0x6f, 0xde);
const ACK_COLOR: RGBColor = RGBColor(0x2b, 0xa5, 0x8b);
const MAX_LATENCY_COLOR: RGBColor = RGBColor(0xdf, 0x8a, 0x1d);
const FAULT_START_COLOR: RGBColor = RGBColor(0xe5, 0x48, 0x4d);
const FAULT_COLOR: RGBAColor = RGBAColor(0xe5, 0x48, 0x4d, 0.15);
const RECOVERY_COLOR: RGBAColor = RGBAColor(0xe8, 0xb9, 0x3a, 0.18);
const NODE_COLORS: [RGBColor; 9] = [
    RGBColor(0x3f, 0x73, 0xc9),
    RGBColor(0x23, 0x87, 0x6f),
    RGBColor(0x8a, 0x5c, 0xc2),
    RGBColor(0xb5, 0x69, 0x1c),
    RGBColor(0xb9, 0x4d, 0x7f),
    RGBColor(0x55, 0x70, 0x8a),
    RGBColor(0x6d, 0x82, 0x24),
    RGBColor(0x1c, 0x85, 0xa3),
    RGBColor(0x8c, 0x62, 0x47),
];

/// A chart whose x axis is the time since the start of the run, in seconds.
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

struct YAxis<'a> {
    range: Range<f64>,
    height: u32,
    max_label_count: usize,
    format_label: &'a dyn Fn(&f64) -> String,
}

struct Timeline<'a> {
    summary: &'a RunSummary<'a>,
    duration_seconds: f64,
    /// The interval that one point represents, which is a multiple of 0.1 s.
    bucket_seconds: f64,
}

pub fn render_charts(summary: &RunSummary) -> Result<String> {
    let duration_seconds = summary.run.duration.as_secs_f64().max(0.1);
    let bucket_seconds = (duration_seconds / MAX_POINT_COUNT * 10.0).ceil() / 10.0;
    let timeline = Timeline { summary, duration_seconds, bucket_seconds };
    Ok([timeline.render_throughput()?, timeline.render_latency()?, timeline.render_leaders()?]
        .concat())
}

fn render_heading(title: &str, legend: &[(RGBAColor, impl AsRef<str>)]) -> String {
    let legend = render_each(legend, |(RGBAColor(red, green, blue, alpha), name)| {
        let (color, name) =
            (format!("rgb({red} {green} {blue} / {alpha})"), escape_html(name.as_ref()));
        format!(r#"<span><i style="background: {color}"></i>{name}</span>"#)
    });
    format!("<h2>{title}{legend}</h2>")
}

fn get_node_color(node: usize) -> RGBColor {
    NODE_COLORS[node.saturating_sub(1) % NODE_COLORS.len()]
}

impl Timeline<'_> {
    fn time_to_x(&self, time: Duration) -> f64 {
        time.as_secs_f64().min(self.duration_seconds)
    }

    /// Groups `values` into buckets by timestamp. The last, partial bucket is dropped.
    fn group_into_buckets(&self, values: impl Iterator<Item = (Duration, f64)>) -> Vec<Vec<f64>> {
        let mut buckets = vec![Vec::new(); (self.duration_seconds / self.bucket_seconds) as usize];
        for (time, value) in values {
            if let Some(bucket) =
                buckets.get_mut((time.as_secs_f64() / self.bucket_seconds) as usize)
            {
                bucket.push(value);
            }
        }
        buckets
    }

    /// Draws a line through one value per bucket, with a gap at each `None`.
    fn draw_line(
        &self,
        chart: &Chart<'_, '_>,
        style: ShapeStyle,
        values: impl Iterator<Item = Option<f64>>,
    ) -> Result<()> {
        let to_point = |(value, index): (Option<f64>, u32)| {
            Some(((f64::from(index) + 0.5) * self.bucket_seconds, value?))
        };
        let points: Vec<_> = values.zip(0..).map(to_point).collect();
        for section in points.split(Option::is_none) {
            match *section {
                [] => {}
                [Some(point)] => {
                    chart.plotting_area().draw(&Circle::new(point, 1, style.filled()))?
                }
                _ => {
                    let path: Vec<_> = section.iter().flatten().copied().collect();
                    chart.plotting_area().draw(&PathElement::new(path, style))?;
                }
            }
        }
        Ok(())
    }

    fn draw_band(
        &self,
        chart: &Chart<'_, '_>,
        color: impl Color,
        (start, end): (Duration, Duration),
        y_range: Range<f64>,
    ) -> Result<()> {
        let corners = [(self.time_to_x(start), y_range.end), (self.time_to_x(end), y_range.start)];
        Ok(chart.plotting_area().draw(&Rectangle::new(corners, color.filled()))?)
    }

    fn draw_faults(&self, chart: &Chart<'_, '_>) -> Result<()> {
        let (fault_windows, y_range) = (&self.summary.run.fault_windows, chart.y_range());
        for (index, window) in fault_windows.iter().enumerate() {
            self.draw_band(
                chart,
                FAULT_COLOR,
                (window.started_at, window.reverted_at),
                y_range.clone(),
            )?;
            self.draw_band(
                chart,
                RECOVERY_COLOR,
                (window.reverted_at, window.recovered_at),
                y_range.clone(),
            )?;
            let (x, area) = (self.time_to_x(window.started_at), chart.plotting_area());
            area.draw(&PathElement::new(
                [(x, y_range.start), (x, y_range.end)],
                FAULT_START_COLOR,
            ))?;
            if index % fault_windows.len().div_ceil(MAX_FAULT_LABELS) == 0 {
                let style = make_text_style(FONT_SIZE, FAULT_START_COLOR, HPos::Center);
                let number = Text::new((index + 1).to_string(), (0, -10), style);
                area.draw(&(EmptyElement::at((x, y_range.end)) + number))?;
            }
        }
        Ok(())
    }

    /// Renders the heading, the axes and the faults, and calls `draw` for the data.
    fn render_chart(
        &self,
        title: &str,
        legend: &[(RGBAColor, impl AsRef<str>)],
        y_axis: YAxis<'_>,
        draw: impl FnOnce(&Chart<'_, '_>) -> Result<()>,
    ) -> Result<String> {
        let svg = render_svg(title, (CHART_WIDTH, y_axis.height + 2 * LABEL_HEIGHT), |canvas| {
            let mut chart = ChartBuilder::on(canvas)
                .margin_top(LABEL_HEIGHT)
                .margin_right(14)
                .x_label_area_size(LABEL_HEIGHT)
                .y_label_area_size(100)
                .build_cartesian_2d(0.0..self.duration_seconds, y_axis.range)?;
            chart
                .configure_mesh()
                .disable_x_mesh()
                .max_light_lines(0)
                .bold_line_style(GRID_COLOR)
                .axis_style(GRID_COLOR)
                .label_style(make_text_style(FONT_SIZE, LABEL_COLOR, HPos::Center))
                .x_labels((self.duration_seconds as usize + 1).min(15))
                .x_label_formatter(&|seconds| format!("{seconds} s"))
                .y_labels(y_axis.max_label_count)
                .y_label_formatter(y_axis.format_label)
                .draw()?;
            self.draw_faults(&chart)?;
            draw(&chart)
        })?;
        Ok(render_heading(title, legend) + &svg)
    }

    fn render_throughput(&self) -> Result<String> {
        let RunSummary { run, measurements, .. } = self.summary;
        let acked = run.history.calls.iter().filter_map(|call| match call.action {
            Action::Ack { outcome: Ok(count), .. } => Some((call.completed_at, count as f64)),
            _ => None,
        });
        let written = measurements.writes.iter().map(|call| (call.completed_at, 1.0));
        let [ack_rates, write_rates] =
            [self.group_into_buckets(acked), self.group_into_buckets(written)].map(|buckets| {
                buckets
                    .iter()
                    .map(|it| it.iter().sum::<f64>() / self.bucket_seconds)
                    .collect::<Vec<_>>()
            });
        let max_rate = ack_rates.iter().chain(&write_rates).copied().fold(4.0, f64::max);
        let y_axis = YAxis {
            range: 0.0..max_rate * 1.1,
            height: PLOT_HEIGHT,
            max_label_count: 5,
            format_label: &|&rate| format_thousands(rate as u64),
        };
        let pause = format!(
            "longest pause, {}",
            format_duration(Some(measurements.longest_pause_duration()))
        );
        let legend = [
            (WRITE_COLOR.to_rgba(), "written"),
            (ACK_COLOR.to_rgba(), "acknowledged by the group"),
            (FAULT_COLOR, "fault"),
            (RECOVERY_COLOR, "recovery"),
            (LABEL_COLOR.to_rgba(), &pause),
        ];
        self.render_chart("Entries per second", &legend, y_axis, |chart| {
            self.draw_line(chart, ACK_COLOR.stroke_width(1), ack_rates.into_iter().map(Some))?;
            self.draw_line(chart, WRITE_COLOR.stroke_width(2), write_rates.into_iter().map(Some))?;
            self.draw_band(chart, LABEL_COLOR, measurements.longest_pause, 0.0..max_rate * 0.05)
        })
    }

    /// The y axis is the base-10 logarithm of the latency in milliseconds.
    fn render_latency(&self) -> Result<String> {
        let writes = self.summary.measurements.writes.iter();
        let mut buckets = self.group_into_buckets(writes.map(|it| {
            (it.completed_at, to_milliseconds(it.completed_at - it.sent_at).max(0.01).log10())
        }));
        buckets.iter_mut().for_each(|bucket| bucket.sort_by(f64::total_cmp));
        let medians = buckets.iter().map(|bucket| bucket.get(bucket.len() / 2).copied());
        let maxima = buckets.iter().map(|bucket| bucket.last().copied());
        let low = medians.clone().flatten().fold(0.0, f64::min).floor();
        let high = maxima.clone().flatten().fold(1.0, f64::max).ceil();
        let y_axis = YAxis {
            range: low..high,
            height: PLOT_HEIGHT,
            max_label_count: (high - low) as usize + 1,
            format_label: &|power| match power.round() as i32 {
                power @ ..3 => format!("{} ms", 10_f64.powi(power)),
                power => format!("{} s", 10_f64.powi(power - 3)),
            },
        };
        let legend = [(WRITE_COLOR.to_rgba(), "median"), (MAX_LATENCY_COLOR.to_rgba(), "slowest")];
        self.render_chart("Write latency", &legend, y_axis, |chart| {
            self.draw_line(chart, MAX_LATENCY_COLOR.stroke_width(1), maxima)?;
            self.draw_line(chart, WRITE_COLOR.stroke_width(2), medians)
        })
    }

    /// Each shard has a row, and the y axis is the negated row index.
    fn render_leaders(&self) -> Result<String> {
        let RunSummary { run, scenario, .. } = self.summary;
        let row_count = run.leader_terms.len().max(1);
        let y_axis = YAxis {
            range: 0.5 - row_count as f64..0.5,
            height: ROW_HEIGHT * row_count as u32,
            max_label_count: row_count,
            format_label: &|y| {
                render_each(run.leader_terms.keys().nth(y.abs().round() as usize), |shard| {
                    let is_home = run.partition_shards.first() == Some(shard);
                    format!("{}shard {shard}", if is_home { "home, " } else { "" })
                })
            },
        };
        let make_legend_item =
            |node| (get_node_color(usize::from(node)).to_rgba(), format!("node {node}"));
        let legend: Vec<_> = (1..=scenario.nodes).map(make_legend_item).collect();
        self.render_chart("Leaders", &legend, y_axis, |chart| {
            for (terms, row_index) in run.leader_terms.values().zip(0..) {
                let ends = terms.iter().skip(1).map(|next| next.observed_at).chain([run.duration]);
                for (term, end) in terms.iter().zip(ends) {
                    self.draw_leader_term(chart, term, end, -f64::from(row_index))?;
                }
            }
            Ok(())
        })
    }

    /// Draws a bar that ends at `end`, with the node and the term as far as they fit in it.
    fn draw_leader_term(
        &self,
        chart: &Chart<'_, '_>,
        &LeaderTerm { observed_at, term, node }: &LeaderTerm,
        end: Duration,
        y: f64,
    ) -> Result<()> {
        self.draw_band(chart, get_node_color(node.into()), (observed_at, end), y - 0.4..y + 0.4)?;
        let (left, right) = (self.time_to_x(observed_at), self.time_to_x(end));
        let label = match chart.backend_coord(&(right, y)).0 - chart.backend_coord(&(left, y)).0 {
            ..15 => return Ok(()),
            15..110 => node.to_string(),
            _ => format!("node {node}, term {term}"),
        };
        let style = make_text_style(FONT_SIZE, WHITE, HPos::Center);
        Ok(chart.plotting_area().draw(&Text::new(label, (left.midpoint(right), y), style))?)
    }
}
