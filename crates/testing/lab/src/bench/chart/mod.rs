//! Writes benchmark charts as SVG files.

pub mod bars;
pub mod lines;

use std::path::Path;

use anyhow::{Context, Result};
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use crate::svg::{Canvas, make_text_style, render_svg};

const TITLE_HEIGHT: u32 = 40;
const GRID_COLOR: RGBColor = RGBColor(0xdc, 0xdc, 0xdc);
const BLUE_COLOR: RGBColor = RGBColor(0x0b, 0x62, 0xc4);
const RED_COLOR: RGBColor = RGBColor(0xc4, 0x26, 0x2e);

/// Writes a chart with a white background. `draw` must leave the top [`TITLE_HEIGHT`] pixels empty.
fn save_chart(
    path: &Path,
    title: &str,
    size: (u32, u32),
    draw: impl FnOnce(&Canvas<'_>) -> Result<()>,
) -> Result<()> {
    let svg = render_svg(title, size, |canvas| {
        canvas.fill(&WHITE)?;
        let position = (size.0 as i32 / 2, TITLE_HEIGHT as i32 / 2);
        canvas.draw_text(title, &make_text_style(20, BLACK, HPos::Center), position)?;
        draw(canvas)
    })?;
    std::fs::write(path, svg).with_context(|| format!("writing {path:?}"))
}

fn make_label_style(alignment: HPos) -> TextStyle<'static> {
    make_text_style(16, BLACK, alignment)
}
