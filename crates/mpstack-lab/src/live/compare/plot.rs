//! Mean object times as a bar chart.

use anyhow::{Result, ensure};
use plotters::prelude::*;

use super::contender::Kind;
use super::results::Cell;
use crate::table::printable;

const WIDTH: i32 = 760;
const BARS_START: i32 = 330;
const LONGEST_BAR: f64 = 360.0;
const ROW: i32 = 17;
const FONT: (&str, i32) = ("sans-serif", 15);

struct Bar {
    label: String,
    millis: f64,
    colour: RGBColor,
}

/// The limit, plain TCP on its best link and every other contender, for a trial of objects.
fn bars(cell: &Cell) -> Option<Vec<Bar>> {
    let limit = Bar {
        label: "limit".into(),
        millis: cell.limit_ms().filter(|_| !cell.trial.is_from_lan())?,
        colour: RGBColor(190, 190, 190),
    };
    let measured = |is_tcp: bool| {
        let rows =
            (cell.rows.iter()).filter(move |row| (row.contender.kind == Kind::Tcp) == is_tcp);
        rows.filter_map(|row| {
            let label = row.contender.label(&cell.scenario);
            let (label, colour) = match row.contender.kind {
                Kind::Tcp => ("TCP on the best link".into(), RGBColor(230, 159, 0)),
                Kind::Linux => (label, RGBColor(213, 94, 0)),
                _ => (label, RGBColor(0, 114, 178)),
            };
            let millis = row.outcome.as_ref().ok()?.mean_ms?;
            Some(Bar {
                label,
                millis,
                colour,
            })
        })
    };
    let best_tcp = measured(true).min_by(|a, b| a.millis.total_cmp(&b.millis));
    Some(
        [limit]
            .into_iter()
            .chain(best_tcp)
            .chain(measured(false))
            .collect(),
    )
}

/// A group of bars for each trial of objects, all to one scale.
pub fn to_svg(cells: &[Cell]) -> Result<String> {
    let groups: Vec<_> = cells
        .iter()
        .filter_map(|cell| Some((cell, bars(cell)?)))
        .collect();
    ensure!(
        !groups.is_empty(),
        "--svg plots object times, and this run had none"
    );
    let all_bars = || groups.iter().flat_map(|(_, bars)| bars);
    let slowest = all_bars().map(|bar| bar.millis).fold(0.0, f64::max);
    let height = ROW * (all_bars().count() + groups.len() + 2) as i32;

    let mut svg = String::new();
    {
        let area =
            SVGBackend::with_string(&mut svg, (WIDTH as u32, height as u32)).into_drawing_area();
        let text = |text: &str, x, y| area.draw(&Text::new(printable(text), (x, y + 2), FONT));
        area.fill(&WHITE)?;
        text(
            "Mean time to the last byte; shorter is better",
            BARS_START,
            6,
        )?;
        let mut y = 2 * ROW;
        for (cell, bars) in &groups {
            text(&cell.scenario.name, 10, y)?;
            text(&cell.trial.label(&cell.scenario), 10, y + ROW)?;
            for bar in bars {
                let end = BARS_START + (bar.millis / slowest * LONGEST_BAR) as i32;
                text(&bar.label, 170, y)?;
                area.draw(&Rectangle::new(
                    [(BARS_START, y), (end, y + ROW - 3)],
                    bar.colour.filled(),
                ))?;
                text(&format!("{:.0} ms", bar.millis), end + 6, y)?;
                y += ROW;
            }
            y += ROW;
        }
    }
    Ok(svg)
}
