//! The self-contained HTML report of `sim`.

use std::fmt::Write;

use anyhow::Result;

use super::{Comparison, PathSample, SegmentTrip, Timeline};
use crate::{
    report::{Chart, Series},
    scenario::{Scenario, Workload},
    table::{Table, printable},
};

/// With more schedulers than this, each one's plots start folded away.
const MAX_UNFOLDED: usize = 4;

/// One line on what was run.
pub(super) fn caption(scenario: &Scenario) -> String {
    let (name, seed, cc) = (
        &scenario.name,
        scenario.seed,
        scenario.cc.unwrap_or_default(),
    );
    match scenario.run_count() {
        1 => format!("{name}: {cc}, seed {seed}"),
        runs => {
            format!("{name}: {cc}, {runs} runs from seed {seed}; ± is a 95% confidence interval")
        }
    }
}

/// The whole page. It has no script and loads nothing.
pub(super) fn page(scenario: &Scenario, comparisons: &[Comparison<'_>]) -> Result<String> {
    let (name, caption) = (escape(&scenario.name), escape(&caption(scenario)));
    let mut page = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>{name}: mpstack-lab</title>\n<style>\n{}</style>\n\
         <h1>Schedulers on {name}</h1>\n<p>{caption}</p>\n",
        include_str!("style.css")
    );
    write_table(&mut page, &paths_table(scenario))?;
    for comparison in comparisons {
        write_comparison(&mut page, comparison)?;
    }
    Ok(page + "</html>\n")
}

fn paths_table(scenario: &Scenario) -> Table {
    let headings = [
        "path",
        "Mbit/s",
        "RTT ms",
        "queue ms",
        "loss",
        "jitter ms",
        "events",
        "policer Mbit/s",
        "grant ms",
    ];
    let mut table = Table::new(1, &headings);
    for (index, path) in scenario.paths.iter().enumerate() {
        let rate = match &path.trace {
            Some(trace) => format!("{:.1} (trace)", trace.mean_mbit()),
            None => path.rate_mbit.to_string(),
        };
        let rate = match path.up_mbit {
            Some(up) => format!("{rate} down, {up} up"),
            None => rate,
        };
        let events = scenario.events.iter().filter(|event| event.path == index);
        let role = if path.backup { " (backup)" } else { "" };
        table.row([
            format!("{}{role}", path.name),
            rate,
            path.rtt_ms.to_string(),
            path.queue_ms.to_string(),
            format!("{}%", crate::stats::rounded(path.loss * 100.0)),
            path.jitter_ms.to_string(),
            events.count().to_string(),
            (path.policer.map(|policer| policer.down_mbit.to_string())).unwrap_or_default(),
            match path.grant_ms > 0.0 {
                true => path.grant_ms.to_string(),
                false => String::new(),
            },
        ]);
    }
    table
}

fn write_comparison(page: &mut String, comparison: &Comparison<'_>) -> Result<()> {
    writeln!(page, "<h2>{}</h2>", escape(&comparison.title()))?;
    write_table(page, &comparison.table())?;
    if !matches!(comparison.workload, Workload::Bulk(_)) {
        page.push_str(&completion_times(comparison).svg()?);
    }

    let timelines: Vec<_> = (comparison.contenders.iter())
        .filter_map(|contender| Some((&contender.name, contender.runs[0].timeline.as_ref()?)))
        .collect();
    let trips = timelines
        .iter()
        .flat_map(|(_, timeline)| &timeline.segments);
    let last_arrival = trips.map(|trip| trip.arrived_ms).fold(0.0, f64::max);
    let open = if timelines.len() <= MAX_UNFOLDED {
        " open"
    } else {
        ""
    };
    for (name, timeline) in timelines {
        writeln!(
            page,
            "<details{open}><summary>{}, first run</summary>",
            escape(name)
        )?;
        for chart in timeline_charts(comparison.scenario, timeline, last_arrival) {
            page.push_str(&chart.svg()?);
        }
        writeln!(page, "</details>")?;
    }
    Ok(())
}

fn completion_times(comparison: &Comparison<'_>) -> Chart {
    let series = comparison.contenders.iter().map(|contender| {
        let times = contender.runs.iter().flat_map(|run| &run.times_ms);
        Series::cdf(&contender.name, times.copied().collect())
    });
    Chart {
        title: "Completion time".into(),
        x_label: "ms",
        y_label: "share finished",
        series: series.collect(),
        ..Chart::default()
    }
}

fn timeline_charts(scenario: &Scenario, timeline: &Timeline, last_arrival: f64) -> [Chart; 4] {
    let names = || scenario.paths.iter().map(|path| path.name.clone());
    let line = |trip: &SegmentTrip| {
        let kilobytes = trip.offset as f64 / 1e3;
        vec![(trip.sent_ms, kilobytes), (trip.arrived_ms, kilobytes)]
    };
    let trips = names().enumerate().map(|(path, name)| {
        let trips = timeline.segments.iter().filter(|trip| trip.path == path);
        let lines = trips.map(line).collect();
        Series { name, lines }
    });
    let over_time = |title: &str, y_label, value: fn(&PathSample) -> f64| Chart {
        title: title.into(),
        x_label: "s",
        y_label,
        series: (names().zip(&timeline.paths))
            .map(|(name, samples)| Series::line(name, samples.iter().map(|s| (s.at_s, value(s)))))
            .collect(),
        ..Chart::default()
    };
    [
        Chart {
            title: "First segments, from sending to arrival".into(),
            x_label: "ms",
            y_label: "place in the data, kB",
            x_max: last_arrival,
            series: trips.collect(),
        },
        over_time("Congestion window", "kB", |sample| sample.cwnd as f64 / 1e3),
        over_time("Smoothed RTT", "ms", |sample| sample.srtt_ms),
        over_time("Link queue", "packets", |sample| sample.queue as f64),
    ]
}

fn write_table(page: &mut String, table: &Table) -> std::fmt::Result {
    writeln!(page, "<table>")?;
    for (index, row) in table.lines().enumerate() {
        let tag = if index == 0 { "th" } else { "td" };
        let cells = row
            .iter()
            .map(|cell| format!("<{tag}>{}</{tag}>", escape(cell)));
        writeln!(page, "<tr>{}</tr>", cells.collect::<String>())?;
    }
    writeln!(page, "</table>")
}

/// For text between tags. No user's text goes into an attribute.
fn escape(text: &str) -> String {
    printable(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}
