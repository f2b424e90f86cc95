//! Renders ratios as a bar chart with a logarithmic scale and a baseline of 1.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::{BLUE_COLOR, GRID_COLOR, RED_COLOR, TITLE_HEIGHT, make_label_style, save_chart};
use crate::svg::Canvas;

const CHART_WIDTH: u32 = 840;
const LABELS_RIGHT: i32 = 220;
/// The space for a bar's value on each side of the plot.
const VALUE_WIDTH: i32 = 55;
const AXIS_HEIGHT: u32 = 26;
const ROW_HEIGHT: u32 = 19;
const BAR_HEIGHT: u32 = 13;

pub struct Bar {
    pub label: String,
    pub ratio: f64,
}

pub fn save_bar_chart(path: &Path, title: &str, bars: &[Bar]) -> Result<()> {
    let height = TITLE_HEIGHT + AXIS_HEIGHT + ROW_HEIGHT * (bars.len() as u32 + 1);
    save_chart(path, title, (CHART_WIDTH, height), |canvas| draw_bars(canvas, bars))
}

/// The x axis is the base-2 logarithm of the ratio, and the y axis is the negated row index.
fn draw_bars(canvas: &Canvas<'_>, bars: &[Bar]) -> Result<()> {
    let exponents = || bars.iter().map(|bar| bar.ratio.log2()).filter(|it| it.is_finite());
    let min_exponent = exponents().fold(-1.0, f64::min).floor();
    let max_exponent = exponents().fold(1.0, f64::max).ceil();
    let mut chart = ChartBuilder::on(canvas)
        .margin_top(TITLE_HEIGHT)
        .margin_bottom(ROW_HEIGHT)
        .margin_left(LABELS_RIGHT + VALUE_WIDTH)
        .margin_right(VALUE_WIDTH)
        .top_x_label_area_size(AXIS_HEIGHT)
        .build_cartesian_2d(min_exponent..max_exponent, 0.5 - bars.len() as f64..0.5)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID_COLOR)
        .axis_style(GRID_COLOR)
        .label_style(make_label_style(HPos::Center))
        .x_labels((max_exponent - min_exponent) as usize + 1)
        .x_label_formatter(&|&exponent| {
            let factor = exponent.abs().exp2();
            if exponent.round() < 0.0 { format!("1/{factor:.0}") } else { format!("{factor:.0}x") }
        })
        .draw()?;
    let rows = chart.y_range();
    chart.draw_series([PathElement::new([(0.0, rows.start), (0.0, rows.end)], BLACK)])?;
    for (Bar { label, ratio }, row_index) in bars.iter().zip(0..) {
        let exponent = ratio.log2().clamp(min_exponent, max_exponent);
        let [start, end] =
            [0.0, exponent].map(|x| chart.backend_coord(&(x, -f64::from(row_index))));
        let (color, alignment, value_offset) =
            if *ratio < 1.0 { (RED_COLOR, HPos::Right, -5) } else { (BLUE_COLOR, HPos::Left, 5) };
        canvas.draw_text(label, &make_label_style(HPos::Right), (LABELS_RIGHT, end.1))?;
        canvas.draw(&PathElement::new([start, end], color.stroke_width(BAR_HEIGHT)))?;
        let value = format!("{ratio:.2}x");
        canvas.draw_text(&value, &make_label_style(alignment), (end.0 + value_offset, end.1))?;
    }
    Ok(())
}
