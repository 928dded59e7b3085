//! How long traffic stalls when a path silently fails.

use std::fmt;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{EXCHANGE_BYTES, Measurement, Session};
use crate::live::http::{HttpClient, Transfer};
use crate::stats::millis;

/// Each round cuts at another instant.
pub const ROUNDS: u32 = 3;
const BEFORE_CUT: Duration = Duration::from_millis(1500);
const AFTER_CUT: Duration = Duration::from_secs(2);
/// Long enough for a write to reach the link, too short for it to cross.
const JUST_AFTER: Duration = Duration::from_millis(2);

/// The traffic that a cut interrupts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interrupted {
    Download,
    /// Small requests and responses, back to back.
    Exchanges,
    /// A single exchange with no later data to reveal the loss. The three rounds lose its request,
    /// a small response and a response of 22 kB.
    LastWrite,
}

impl Interrupted {
    pub const ALL: [Self; 3] = [Self::Download, Self::Exchanges, Self::LastWrite];
}

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Download => "in a download",
            Self::Exchanges => "in exchanges",
            Self::LastWrite => "after the last write",
        })
    }
}

pub fn run(
    session: &Session<'_>,
    path: usize,
    during: Interrupted,
    round: u32,
) -> Result<Measurement> {
    let client = session.connect()?;
    let cut_at = BEFORE_CUT + Duration::from_millis(7) * round;
    let gap = session.play(|| match during {
        Interrupted::Download => download(session, client, path, cut_at),
        Interrupted::Exchanges => exchanges(session, client, path, cut_at),
        Interrupted::LastWrite => last_write(session, client, path, round),
    })?;
    Ok(Measurement {
        longest_gap_ms: Some(millis(gap)),
        ..Measurement::default()
    })
}

fn download(
    session: &Session<'_>,
    client: HttpClient,
    path: usize,
    cut_at: Duration,
) -> Result<Duration> {
    let transfer = Transfer::download(client)?;
    sleep(cut_at);
    transfer.take_longest_gap();
    session.bed.cut(path)?;
    sleep(AFTER_CUT);
    transfer.wait_for_more(1)?;
    let gap = transfer.take_longest_gap();
    transfer.stop()?;
    Ok(gap)
}

fn exchanges(
    session: &Session<'_>,
    mut client: HttpClient,
    path: usize,
    cut_at: Duration,
) -> Result<Duration> {
    let (bed, started) = (&session.bed, Instant::now());
    thread::scope(|scope| {
        let cutter = scope.spawn(|| {
            sleep(cut_at);
            bed.cut(path)
        });
        let mut longest = Duration::ZERO;
        while started.elapsed() < cut_at + AFTER_CUT {
            let began = Instant::now();
            client.get(EXCHANGE_BYTES)?;
            if started.elapsed() > cut_at {
                longest = longest.max(began.elapsed());
            }
        }
        cutter.join().ok().context("the path was not cut")??;
        Ok(longest)
    })
}

fn last_write(
    session: &Session<'_>,
    mut client: HttpClient,
    path: usize,
    round: u32,
) -> Result<Duration> {
    let size = if round == 2 { 22_000 } else { EXCHANGE_BYTES };
    for _ in 0..5 {
        client.get(size)?;
        sleep(Duration::from_millis(150));
    }
    let began = Instant::now();
    client.request(size)?;
    while round > 0 && session.web.last_response() < Some(began) && began.elapsed() < AFTER_CUT {
        sleep(Duration::from_micros(200));
    }
    sleep(JUST_AFTER);
    session.bed.cut(path)?;
    client.receive(size, |_| true)?;
    Ok(began.elapsed())
}
