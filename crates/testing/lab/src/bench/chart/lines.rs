//! Renders rates as line charts in side-by-side panels.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::{BLUE_COLOR, GRID_COLOR, RED_COLOR, TITLE_HEIGHT, make_label_style, save_chart};
use crate::svg::Canvas;

const PANEL_WIDTH: u32 = 420;
const CHART_HEIGHT: u32 = 370;
const LEGEND_HEIGHT: u32 = 40;
const Y_LABEL_WIDTH: i32 = 60;
const MAX_X_LABELS: usize = 14;

/// A series' color, and the lengths of its dashes and gaps in pixels unless it is solid.
type LineStyle = (RGBColor, Option<(u32, u32)>);

const LINE_STYLES: [LineStyle; 4] = [
    (BLUE_COLOR, None),
    (RGBColor(0x1a, 0x8a, 0x4a), Some((2, 3))),
    (RGBColor(0xb8, 0x6e, 0x00), None),
    (RED_COLOR, Some((6, 4))),
];

pub struct Panel {
    title: &'static str,
    /// The suffix of each x-axis label.
    x_unit: &'static str,
    pub series: Vec<Series>,
}

/// One line of a panel. A series with a single point is drawn as a horizontal line.
pub struct Series {
    pub name: String,
    pub points: Vec<(u8, f64)>,
}

pub fn save_line_chart(path: &Path, title: &str, panels: &[Panel]) -> Result<()> {
    save_chart(path, title, (PANEL_WIDTH * panels.len() as u32, CHART_HEIGHT), |canvas| {
        let areas =
            canvas.margin(TITLE_HEIGHT, LEGEND_HEIGHT, 0, 0).split_evenly((1, panels.len()));
        panels.iter().zip(&areas).try_for_each(|(panel, area)| panel.draw(canvas, area))?;
        let legend_series = panels.iter().take(1).flat_map(|panel| &panel.series);
        for ((series, style), index) in legend_series.zip(LINE_STYLES).zip(0..) {
            let (x, y) = (Y_LABEL_WIDTH + 190 * index, (CHART_HEIGHT - LEGEND_HEIGHT / 2) as i32);
            draw_line(canvas, vec![(x, y), (x + 26, y)], style)?;
            canvas.draw_text(&series.name, &make_label_style(HPos::Left), (x + 32, y))?;
        }
        Ok(())
    })
}

impl Panel {
    pub fn new(title: &'static str, x_unit: &'static str) -> Self {
        Self { title, x_unit, series: Vec::new() }
    }

    /// Draws the panel in `area`, which is a part of `canvas`.
    fn draw(&self, canvas: &Canvas<'_>, area: &Canvas<'_>) -> Result<()> {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let x_values: BTreeSet<i32> = points().map(|point| point.0.into()).collect();
        let (Some(&min_x), Some(&max_x)) = (x_values.first(), x_values.last()) else {
            return Ok(());
        };
        let max_rate = points().map(|point| point.1).fold(5000.0, f64::max);
        let mut chart = ChartBuilder::on(area)
            .caption(self.title, make_label_style(HPos::Center))
            .margin_right(30)
            .x_label_area_size(30)
            .y_label_area_size(Y_LABEL_WIDTH)
            .build_cartesian_2d(min_x - 1..max_x + 1, 0.0..max_rate * 1.1)?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .y_max_light_lines(0)
            .bold_line_style(GRID_COLOR)
            .axis_style(GRID_COLOR)
            .label_style(make_label_style(HPos::Center))
            .x_labels(MAX_X_LABELS)
            .x_label_formatter(&|x| match x_values.contains(x) {
                true => format!("{x}{}", self.x_unit),
                false => String::new(),
            })
            .y_labels(7)
            .y_label_formatter(&|rate| format!("{}k", rate / 1000.0))
            .draw()?;
        for (series, style) in self.series.iter().zip(LINE_STYLES) {
            let to_pixel = |&(x, rate): &(u8, f64)| chart.backend_coord(&(x.into(), rate));
            let mut pixels: Vec<_> = series.points.iter().map(to_pixel).collect();
            for &pixel in &pixels {
                canvas.draw(&Circle::new(pixel, 4, style.0.filled()))?;
            }
            if let [(_, rate)] = series.points[..] {
                pixels.push(chart.backend_coord(&(max_x + 1, rate)));
            }
            draw_line(canvas, pixels, style)?;
        }
        Ok(())
    }
}

fn draw_line(
    canvas: &Canvas<'_>,
    pixels: Vec<(i32, i32)>,
    (color, dashes): LineStyle,
) -> Result<()> {
    let style = color.stroke_width(2);
    match dashes {
        Some((dash, gap)) => canvas.draw(&DashedPathElement::new(pixels, dash, gap, style))?,
        None => canvas.draw(&PathElement::new(pixels, style))?,
    }
    Ok(())
}
