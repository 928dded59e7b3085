//! The bounds of the named cases.

use super::trial::{Measurement, STOPPED_READERS};
use crate::calls::CallFigures;
use crate::household::Figures;
use crate::target::Target;

/// What a daemon may hold for each stalled connection outside `--max-memory`; see `docs/daemon.md`.
const CONNECTION_BYTES: f64 = 128e3;

/// Reads one figure of a trial, if the trial has it.
pub type Figure = fn(&Measurement) -> Option<f64>;

/// A figure, and how far it may go.
#[derive(Clone, Copy)]
pub struct Bound {
    pub target: &'static str,
    pub figure: Figure,
    /// [`Target::AtLeast`] or [`Target::AtMost`].
    pub side: fn(f64) -> Target,
    pub limit: Limit,
}

#[derive(Clone, Copy)]
pub enum Limit {
    Fixed(f64),
    /// Linux's figure in the same run, times the first number, plus the second.
    Linux(f64, f64),
    /// This many times the highest figure of a link alone in the same run.
    BestLink(f64),
    /// This many times the workload's limit, plus the nearest path's round trip.
    Physical(f64),
}

fn at_most(target: &'static str, figure: Figure, limit: Limit) -> Bound {
    Bound {
        target,
        figure,
        side: Target::AtMost,
        limit,
    }
}

fn at_least(target: &'static str, figure: Figure, limit: Limit) -> Bound {
    Bound {
        side: Target::AtLeast,
        ..at_most(target, figure, limit)
    }
}

fn of(measured: &Measurement) -> Option<&Figures> {
    measured.household.as_ref()
}

pub fn down(percent: f64) -> Bound {
    at_least(
        "household: down, % of capacity",
        |m| Some(of(m)?.down_share? * 100.0),
        Limit::Fixed(percent),
    )
}

pub fn up(percent: f64) -> Bound {
    at_least(
        "household: up, % of capacity",
        |m| Some(of(m)?.up_share? * 100.0),
        Limit::Fixed(percent),
    )
}

pub fn down_mbit(mbit: f64) -> Bound {
    at_least(
        "household: down, Mbit/s",
        |m| Some(of(m)?.down_mbit),
        Limit::Fixed(mbit),
    )
}

pub fn chat_within(ms: f64) -> Bound {
    at_most(
        "household: chat p95 over idle, ms",
        |m| of(m).map(|f| f.chat_p95_ms - f.idle_ms),
        Limit::Fixed(ms),
    )
}

pub fn fetch(ms: f64) -> Bound {
    at_most(
        "household: fetch median, ms",
        |m| of(m)?.fetch_p50_ms,
        Limit::Fixed(ms),
    )
}

pub fn dropped(percent: f64) -> Bound {
    at_most(
        "household: dropped, %",
        |m| Some(of(m)?.dropped * 100.0),
        Limit::Fixed(percent),
    )
}

pub fn jain(index: f64) -> Bound {
    at_least(
        "household: Jain's index",
        |m| Some(of(m)?.jain),
        Limit::Fixed(index),
    )
}

pub fn near_the_limit() -> Bound {
    at_most("burst: mean ms", |m| m.mean_ms, Limit::Physical(1.25))
}

/// Goodput, chat and drops no worse than Linux's, with the margins for noise that the
/// single-connection targets use.
pub fn no_worse_than_linux() -> Vec<Bound> {
    let with_limit = |limit, bound| Bound { limit, ..bound };
    vec![
        with_limit(Limit::Linux(0.95, 0.0), down_mbit(0.0)),
        at_most(
            "household: chat p95, ms",
            |m| Some(of(m)?.chat_p95_ms),
            Limit::Linux(1.05, 2.0),
        ),
        with_limit(Limit::Linux(1.05, 0.1), dropped(0.0)),
    ]
}

pub fn stall_as_linux() -> Bound {
    at_most(
        "household: longest stall, ms",
        |m| Some(of(m)?.longest_stall_ms),
        Limit::Linux(1.0, 0.0),
    )
}

pub fn beside_rival(least: f64, most: f64) -> Vec<Bound> {
    let share = |m: &Measurement| Some(100.0 - of(m)?.rival_share? * 100.0);
    vec![
        at_least("beside CUBIC: at least, %", share, Limit::Fixed(least)),
        at_most("beside CUBIC: at most, %", share, Limit::Fixed(most)),
    ]
}

pub fn client_memory(megabytes: f64) -> Bound {
    at_most(
        "memory: the client's peak, MB",
        |m| m.client_peak_mb,
        Limit::Fixed(megabytes),
    )
}

pub fn within_max_memory(limit_mib: u32) -> Vec<Bound> {
    let bytes = f64::from(limit_mib << 20) + STOPPED_READERS as f64 * CONNECTION_BYTES;
    let megabytes = bytes / 1e6;
    let server = at_most(
        "memory: the server's peak, MB",
        |m| m.server_peak_mb,
        Limit::Fixed(megabytes),
    );
    vec![client_memory(megabytes), server]
}

pub fn ahead(seconds: f64) -> Bound {
    at_most(
        "memory: an uploader's lead, s",
        |m| m.ahead_s,
        Limit::Fixed(seconds),
    )
}

/// The figures of the calls or, without any, of the videos.
fn of_datagrams(measured: &Measurement) -> Option<&CallFigures> {
    let household = of(measured)?;
    household.calls.as_ref().or(household.videos.as_ref())
}

/// At most this many are lost, and none comes twice or changed.
pub fn delivered(lost_percent: f64) -> Vec<Bound> {
    vec![
        at_most(
            "datagrams: lost, %",
            |m| Some(of_datagrams(m)?.lost * 100.0),
            Limit::Fixed(lost_percent),
        ),
        at_most(
            "datagrams: twice or changed",
            |m| Some(of_datagrams(m)?.faulty as f64),
            Limit::Fixed(0.0),
        ),
    ]
}

pub fn gap(ms: f64) -> Bound {
    at_most(
        "datagrams: longest gap, ms",
        |m| Some(of_datagrams(m)?.longest_gap_ms),
        Limit::Fixed(ms),
    )
}

pub fn p99(ms: f64) -> Bound {
    at_most(
        "datagrams: p99 ms",
        |m| of_datagrams(m)?.p99_ms,
        Limit::Fixed(ms),
    )
}

pub fn reordered(percent: f64) -> Bound {
    at_most(
        "datagrams: reordered, %",
        |m| Some(of_datagrams(m)?.reordered * 100.0),
        Limit::Fixed(percent),
    )
}

pub fn quic_mbit(mbit: f64) -> Bound {
    at_least(
        "QUIC: Mbit/s against capacity",
        |m| m.goodput_mbit,
        Limit::Fixed(mbit),
    )
}

pub fn quic_as_best_link(times: f64) -> Bound {
    at_least(
        "QUIC: Mbit/s against the best link",
        |m| m.goodput_mbit,
        Limit::BestLink(times),
    )
}

pub fn quic_beside_tcp(least: f64, most: f64) -> Vec<Bound> {
    let share = |m: &Measurement| Some(m.quic_share? * 100.0);
    vec![
        at_least("QUIC beside TCP: at least, %", share, Limit::Fixed(least)),
        at_most("QUIC beside TCP: at most, %", share, Limit::Fixed(most)),
    ]
}
