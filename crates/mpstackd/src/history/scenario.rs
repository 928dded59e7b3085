//! `status --scenario`: a stretch of the history, as files that `mpstack-lab sim` replays.

use std::{
    fmt::Write as _,
    fs::{self, File},
    io::{BufWriter, Write},
    path::Path,
    str::FromStr,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use super::Sample;

pub const DEFAULT_SECONDS: i64 = 600;
/// These three are limits of the simulator.
const MAX_SECONDS: i64 = 86_400;
const MAX_PATHS: usize = 8;
const MAX_TRACE_LINES: f64 = 15e6;
/// A trace's line lets 1,500 bytes of frames pass, of which this much is payload.
const PAYLOAD_MBIT_PER_LINE: f64 = 1500.0 * 8e-6 * 1420.0 / 1514.0;
/// A link that carried this much of its estimated capacity was full, and what it carried is the better
/// measure.
const FULL: f32 = 0.75;
/// The least rate, since a trace cannot be empty.
const MIN_MBIT: f32 = 0.02;

/// `--from` or `--to`, in seconds since 1970.
#[derive(Clone, Copy)]
pub struct Moment(pub i64);

impl FromStr for Moment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let units = [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400)];
        let ago = units.iter().find_map(|(unit, seconds)| {
            let count: u32 = text
                .trim_start_matches('-')
                .strip_suffix(unit)?
                .parse()
                .ok()?;
            Some(super::now() as i64 - i64::from(count) * seconds)
        });
        let stamp = text.trim_start_matches('@').parse::<f64>().ok();
        let stamp = stamp
            .filter(|it| (0.0..u32::MAX.into()).contains(it))
            .map(|it| it as i64);
        let date = OffsetDateTime::parse(text, &Rfc3339)
            .ok()
            .map(OffsetDateTime::unix_timestamp);
        ago.or(stamp).or(date).map(Self).ok_or_else(|| {
            format!("{text:?} is not a time such as 10m (ago), 2026-05-04T20:15:00+02:00 or seconds since 1970")
        })
    }
}

/// One link's part of the stretch.
#[derive(Deserialize, Serialize)]
pub struct Recording {
    pub name: String,
    pub backup: bool,
    pub samples: Vec<Sample>,
}

/// What the link could carry in each second, and whether it worked.
struct Replay {
    mbit: [Option<Vec<f32>>; 2],
    works: Vec<bool>,
}

impl Recording {
    fn replay(&self, from: i64, to: i64) -> Replay {
        let at = |second| {
            let after = self.samples.partition_point(|it| it.start <= second);
            &self.samples[after.saturating_sub(1)]
        };
        let mbit = [0, 1].map(|way| {
            let capacity = |it: &Sample| {
                let estimate = it.capacity_mbit[way].filter(|_| it.works > 0.5)?;
                Some(if it.mbit[way] > FULL * estimate {
                    it.mbit[way]
                } else {
                    estimate
                })
            };
            // An idle link's estimate is too low, so the time before its first load takes that load's rate.
            let is_full = |it: &&Sample| capacity(it) == Some(it.mbit[way]);
            let loaded = self.samples.iter().filter(is_full).map(|it| it.mbit[way]);
            let most = loaded.reduce(f32::max);
            let first = self
                .samples
                .iter()
                .find(|it| most.is_some_and(|most| it.mbit[way] > most / 2.0));
            let mut last = most.or(self.samples.iter().find_map(capacity))?;
            let each = (from..to).map(|second| {
                let is_known = first.is_none_or(|first| second > first.start);
                last = capacity(at(second)).filter(|_| is_known).unwrap_or(last);
                last.max(MIN_MBIT)
            });
            Some(each.collect())
        });
        Replay {
            mbit,
            works: (from..to).map(|second| at(second).works > 0.5).collect(),
        }
    }

    fn median(&self, figure: impl Fn(&Sample) -> Option<f32>) -> Option<f32> {
        let mut known = Vec::from_iter(self.samples.iter().filter_map(figure));
        known.sort_by(f32::total_cmp);
        known.get(known.len() / 2).copied()
    }
}

/// Replaces no file.
pub fn write(folder: &Path, mut links: Vec<Recording>, from: i64, to: i64) -> Result<()> {
    let samples = || links.iter().flat_map(|link| &link.samples);
    let stretch = samples()
        .map(|it| it.start)
        .min()
        .zip(samples().map(Sample::end).max());
    let (first, last) = stretch.context("the history has nothing in that stretch")?;
    let (from, to) = (from.max(first), to.min(last));
    ensure!(
        to - from <= MAX_SECONDS,
        "a scenario lasts 24 hours at most; narrow --from and --to"
    );
    links.sort_by_key(|link| link.backup);

    let mut text = format!(
        "# The links of a bond, for {} s from {from} s after 1970.\nruns = 1\n",
        to - from
    );
    let mut traces = Vec::new();
    let mut paths = 0;
    for link in links.iter().filter(|link| !link.samples.is_empty()) {
        let (name, replay) = (
            toml::Value::from(&*link.name.replace(char::is_control, " ")),
            link.replay(from, to),
        );
        let rtt_ms = link
            .samples
            .iter()
            .filter_map(|it| it.rtt_ms)
            .reduce(f32::min);
        let ([Some(down), up], Some(rtt_ms), ..MAX_PATHS) = (replay.mbit, rtt_ms, paths) else {
            writeln!(
                text,
                "\n# {name} is left out: it was not measured in this stretch."
            )?;
            continue;
        };
        paths += 1;
        writeln!(text, "\n[[path]]\nname = {name}\nrtt_ms = {rtt_ms:.1}")?;
        writeln!(text, "backup = {}", link.backup && paths > 1)?;
        writeln!(
            text,
            "loss = {:.4}",
            link.median(|it| it.loss[0]).unwrap_or(0.0)
        )?;
        // An upload that was never tried shows only the rate of the ACKs.
        let is_tried = |it: &Sample| it.mbit[1] > it.mbit[0] / 10.0 && it.mbit[1] > 10.0 * MIN_MBIT;
        let up = up.filter(|_| link.samples.iter().any(is_tried));
        for (key, ending, rates) in [("trace", "down", Some(down)), ("trace_up", "up", up)] {
            if let Some(rates) = rates {
                writeln!(text, "{key} = \"path{paths}.{ending}\"")?;
                traces.push((format!("path{paths}.{ending}"), rates));
            }
        }
        let before = [true].into_iter().chain(replay.works.iter().copied());
        for (second, (before, &works)) in before.zip(&replay.works).enumerate() {
            if before != works {
                let action = if works { "mend" } else { "cut" };
                writeln!(
                    text,
                    "\n[[event]]\nat_s = {second}\npath = {name}\naction = \"{action}\""
                )?;
            }
        }
    }
    ensure!(
        paths > 0,
        "no link was measured in that stretch; run a download or `mpstackd speedtest` first"
    );
    writeln!(
        text,
        "\n[workload]\nkind = \"bulk\"\nseconds = {}",
        to - from
    )?;
    for (_, rates) in &traces {
        let lines = rates.iter().map(|&mbit| f64::from(mbit)).sum::<f64>() / PAYLOAD_MBIT_PER_LINE;
        ensure!(
            lines < MAX_TRACE_LINES,
            "the traces would be too large to replay; narrow --from and --to"
        );
    }

    let names = || {
        traces
            .iter()
            .map(|(name, _)| &**name)
            .chain(["scenario.toml"])
    };
    if let Some(taken) = names()
        .map(|name| folder.join(name))
        .find(|file| file.exists())
    {
        anyhow::bail!("{} exists; choose another folder", taken.display());
    }
    let write = || {
        fs::create_dir_all(folder)?;
        for (name, rates) in &traces {
            write_trace(BufWriter::new(File::create_new(folder.join(name))?), rates)?;
        }
        File::create_new(folder.join("scenario.toml"))?.write_all(text.as_bytes())
    };
    write().with_context(|| format!("cannot write to {}", folder.display()))
}

/// In Mahimahi's format: a line for each millisecond at which a packet may leave.
fn write_trace(mut out: impl Write, rates: &[f32]) -> std::io::Result<()> {
    let mut credit = 0.0;
    for ms in 0..rates.len() * 1000 {
        credit += f64::from(rates[ms / 1000]) / 1000.0 / PAYLOAD_MBIT_PER_LINE;
        while credit >= 1.0 {
            credit -= 1.0;
            writeln!(out, "{}", ms + 1)?;
        }
    }
    out.flush()
}
