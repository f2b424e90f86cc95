//! Renders a run as one self-contained HTML page, with no scripts or external resources.

mod charts;

use anyhow::Result;
use braid_checker::CheckResult;

use super::summary::{RunSummary, format_duration, format_thousands};
use crate::svg::escape_html;

const STYLE: &str = include_str!("style.css");

fn render_each<T>(items: impl IntoIterator<Item = T>, render: impl FnMut(T) -> String) -> String {
    items.into_iter().map(render).collect()
}

pub fn render_report(summary: &RunSummary) -> Result<String> {
    let RunSummary { scenario, run, seed, .. } = summary;
    let (name, about) = (escape_html(summary.name), escape_html(&scenario.about));
    let (class, outcome) =
        if summary.has_passed() { ("good", "Passed") } else { ("bad", "Failed") };
    let (load, router_count) = (&scenario.load, scenario.router_count());
    let configuration = [
        format!("Nodes: {}{}", scenario.nodes, if scenario.edge { " and an edge" } else { "" }),
        format!("partitions: {}", run.partition_shards.len()),
        format!("producers: {}", load.producers * router_count),
        format!("readers: {}", load.readers * router_count),
        format!("consumers: {}", load.consumers * router_count),
        format!("entries of {} bytes", load.value_bytes),
        format!("{:.1} s", run.duration.as_secs_f64()),
        format!("seed {seed}"),
    ];
    let configuration = configuration.join(" · ");
    let statistics = render_each(summary.format_statistics(), |(name, value)| {
        format!("<div><dt>{name}</dt><dd>{value}</dd></div>")
    });
    let failure = render_each(&run.failure, |failure| {
        format!(
            "<section><h2>The run was aborted</h2><pre>{}</pre></section>",
            escape_html(failure)
        )
    });
    let (charts, check_rows, fault_table) =
        (charts::render_charts(summary)?, render_check_rows(summary), render_fault_table(summary));
    Ok(format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name}: {outcome}</title>
<style>{STYLE}</style>
<main>
<header>
<p class="quiet">Braid failover report</p>
<h1>{name} <span class="badge {class}">{outcome}</span></h1>
<p>{about}</p>
<p class="quiet">{configuration}</p>
</header>
<dl>{statistics}</dl>
<section>{charts}</section>
{failure}
<div class="pair">
<section><h2>Checks</h2><table>{check_rows}</table></section>
<section><h2>Faults</h2>{fault_table}</section>
</div>
</main>
</html>
"#
    ))
}

fn render_check_rows(summary: &RunSummary) -> String {
    let render_row = |class: &str, mark: &str, text: &str, count: &str| {
        format!(r#"<tr><td class="mark {class}">{mark}<td>{text}<td class="figure quiet">{count}"#)
    };
    let checks = render_each(
        summary.check_results.iter().flat_map(|check_results| &check_results.0),
        |result| {
            let CheckResult { guarantee, examined_count, unit, violation_count, examples, .. } =
                result;
            let examples =
                render_each(examples, |example| format!("<pre>{}</pre>", escape_html(example)));
            let text = format!("{guarantee}{examples}");
            match (violation_count, examined_count) {
                (0, 0) => render_row("quiet", "–", &text, &format!("no {unit}")),
                (0, _) => render_row(
                    "good",
                    "✓",
                    &text,
                    &format!("{} {unit}", format_thousands(*examined_count)),
                ),
                _ => render_row(
                    "bad",
                    "✗",
                    &text,
                    &format!("violations: {}", format_thousands(*violation_count)),
                ),
            }
        },
    );
    let limit_rows = render_each(&summary.limit_checks, |limit_check| {
        let (class, mark) =
            if limit_check.is_satisfied() { ("good", "✓") } else { ("bad", "✗") };
        render_row(class, mark, &limit_check.to_string(), "")
    });
    let unchecked_row = summary
        .check_results
        .is_none()
        .then(|| render_row("bad", "✗", "The history was not checked", ""));
    unchecked_row.unwrap_or_default() + &checks + &limit_rows
}

fn render_fault_table(summary: &RunSummary) -> String {
    let fault_windows = summary.run.fault_windows.iter().zip(&summary.measurements.impacts);
    let rows = render_each(fault_windows.zip(1..), |((fault_window, impact), number)| {
        let times = [impact.recovery_time, Some(impact.longest_pause), impact.max_write_latency]
            .map(format_duration);
        let cells = times.into_iter().chain([format_thousands(impact.failed_call_count as u64)]);
        let cells = render_each(cells, |cell| format!(r#"<td class="figure">{cell}"#));
        format!(
            r#"<tr><td class="mark fault">{number}<td>{}{cells}"#,
            escape_html(&fault_window.description)
        )
    });
    let header_cells = render_each(["Recovery", "Pause", "Slowest", "Failed"], |it| {
        format!(r#"<th class="figure">{it}"#)
    });
    format!(
        r#"<table><tr><th><th>{header_cells}{rows}</table>
<p class="quiet note"><b>Recovery</b> runs from the fault to the reply to the first write sent after it.
<b>Pause</b> is the longest time with no acknowledged write. <b>Slowest</b> is the slowest write through
a node that the fault did not affect. <b>Failed</b> counts calls that got an error or lost their connection.</p>"#
    )
}
