//! Renders a `plotters` drawing as an SVG document.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

/// A drawing area with pixel coordinates.
pub type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Escapes `text` for HTML and SVG. It must be applied to all text from a user or a server, except
/// for text that is drawn on a [`Canvas`].
pub fn escape_html(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// Returns a style for vertically centered text.
pub fn make_text_style(size: u32, color: RGBColor, alignment: HPos) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&color).pos(Pos::new(alignment, VPos::Center))
}

/// Renders what `draw` draws on a canvas of `size` pixels. `title` is the accessible name.
pub fn render_svg(
    title: &str,
    size: (u32, u32),
    draw: impl FnOnce(&Canvas<'_>) -> Result<()>,
) -> Result<String> {
    let mut svg = String::new();
    let canvas = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    draw(&canvas)?;
    canvas.present()?;
    drop(canvas);
    // plotters has no API for attributes, and surrounds the content of each text with line feeds.
    let start_tag = format!(r#"<svg role="img" aria-label="{}""#, escape_html(title));
    Ok(svg.replacen("<svg", &start_tag, 1).replace("\">\n", "\">").replace("\n</text>", "</text>"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn title_and_text_are_escaped() {
        let style = make_text_style(12, BLACK, HPos::Left);
        let svg =
            render_svg("\"<a>", (10, 10), |canvas| Ok(canvas.draw_text("<b>&", &style, (0, 0))?))
                .unwrap();
        assert!(svg.contains(r#"aria-label="&quot;&lt;a&gt;""#), "{svg}");
        assert!(svg.contains(">&lt;b&gt;&amp;</text>"), "{svg}");
    }
}
