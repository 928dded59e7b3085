//! Random households: the cases.

use std::fmt::Write;

use rand::{Rng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;

use super::cases::{Case, MIN_QUEUE_FRAMES, Recipe, log_uniform};
use crate::scenario::{FRAME_BYTES, frames_ms};

const RATE_MBIT: std::ops::Range<f64> = 0.3..300.0;
/// The highest rate of the line behind a policer.
const MAX_LINE_MBIT: f64 = 1000.0;
const MAX_FLOWS: f64 = 200.0;
/// The timed part lasts until the links could carry this much, within [`SECONDS`].
const TIMED_MEGABITS: f64 = 200.0;
/// The length of the timed part. The shortest gives the chat about 100 samples.
const SECONDS: std::ops::RangeInclusive<f64> = 4.0..=20.0;
/// Chats, fetches and calls each ask for at most this share of the capacity.
const LIGHT_SHARE: f64 = 0.1;
/// What one chat puts on a link, headers included.
const CHAT_MBIT: f64 = 0.06;
/// The same for a call, with its copies.
const CALL_MBIT: f64 = 0.25;

/// A scenario file and its summary, written side by side.
#[derive(Default)]
struct Draft {
    text: String,
    summary: String,
}

/// A path's sustained rates in Mbit/s: the policer's, if it has one.
struct Rates {
    down: f64,
    up: f64,
    rtt_ms: f64,
    is_policed: bool,
}

impl Recipe {
    /// Two to four paths of 0.3-300 Mbit/s with every feature of the link model, and 1-200 flows
    /// beside one chat. Some have calls or a video too.
    pub fn household(&self, index: u32) -> Case {
        let rng = &mut self.rng(u64::from(index) | 1 << 32);
        let mut links = Draft::default();
        let count = rng.random_range(2..=4);
        let paths: Vec<_> = (0..count).map(|_| links.path(rng)).collect();
        let down: f64 = paths.iter().map(|path| path.down).sum();
        let up: f64 = paths.iter().map(|path| path.up).sum();
        let farthest_ms = paths.iter().map(|path| path.rtt_ms).fold(0.0, f64::max);
        let seconds = (TIMED_MEGABITS / down).clamp(*SECONDS.start(), *SECONDS.end());
        let seconds = seconds.round();
        let settle = f64::max(seconds * 0.6, 2.0 + farthest_ms / 100.0).round();

        let mut load = Draft::default();
        _ = writeln!(
            load.text,
            "[workload]\nkind = \"household\"\nsettle_s = {settle}\nseconds = {seconds}"
        );
        let has_downloads = load.flows(rng, down, up);
        load.datagrams(&mut self.rng(u64::from(index) | 2 << 32), up);
        if rng.random_bool(0.15) {
            let (path, upload) = (rng.random_range(1..=count), rng.random_bool(0.3));
            _ = writeln!(
                links.text,
                "[[rival]]\npath = \"path{path}\"\nupload = {upload}\n"
            );
            let way = if upload { "up" } else { "down" };
            _ = write!(links.summary, " | rival {way} on {path}");
        }
        if has_downloads && rng.random_bool(0.1) {
            let downloads = rng.random_range(1..=8);
            _ = writeln!(links.text, "[[client]]\ndownloads = {downloads}\n");
            _ = write!(links.summary, " | client with {downloads} down");
        }
        if rng.random_bool(0.25) {
            links.event(rng, &paths, settle + seconds / 2.0);
        }
        Case {
            name: format!("household-{index}"),
            summary: load.summary + &links.summary,
            text: self.header(rng) + &links.text + &load.text,
        }
    }
}

impl Draft {
    /// Writes a key to the file, and `label` to the summary with the value in place of `#`.
    fn key(&mut self, key: &str, value: f64, label: &str) {
        _ = writeln!(self.text, "{key} = {value}");
        self.summary += &label.replace('#', &value.to_string());
    }

    fn path(&mut self, rng: &mut ChaCha8Rng) -> Rates {
        let down = tenths(log_uniform(rng, RATE_MBIT));
        let up = match rng.random_bool(0.7) {
            true => tenths(down / log_uniform(rng, 2.0..12.0)).max(RATE_MBIT.start),
            false => down,
        };
        let rtt_ms = log_uniform(rng, 5.0..200.0).round();
        let is_policed = rng.random_bool(0.15);
        let line = if is_policed {
            f64::min(rng.random_range(2.0..10.0), MAX_LINE_MBIT / down)
        } else {
            1.0
        };
        self.text += "[[path]]\n";
        self.key("rate_mbit", tenths(down * line), " | #");
        self.key("up_mbit", tenths(up * line), "/#M");
        self.key("rtt_ms", rtt_ms, " #ms");
        let least_ms = frames_ms(MIN_QUEUE_FRAMES, up);
        let queue_ms = log_uniform(rng, 10.0..1000.0).max(least_ms);
        self.key("queue_ms", queue_ms.ceil(), " q#");
        if is_policed {
            let bucket = down * 1e6 / 8.0 * log_uniform(rng, 0.02..0.5);
            self.key("policer_mbit", down, " policed #");
            self.key("policer_up_mbit", up, "/#M");
            self.key(
                "policer_bytes",
                bucket.max(MIN_QUEUE_FRAMES * FRAME_BYTES).round(),
                " #B",
            );
        }
        if rng.random_bool(0.3) {
            self.key("grant_ms", rng.random_range(1..=10).into(), " grant #");
        }
        if rng.random_bool(0.15) {
            self.key(
                "jitter_ms",
                tenths(rtt_ms * rng.random_range(0.02..0.2)),
                " jitter #",
            );
        }
        if rng.random_bool(0.3) {
            self.key("loss", random_loss(rng), " loss #");
            if rng.random_bool(0.5) {
                self.key(
                    "loss_burst_ms",
                    log_uniform(rng, 2.0..50.0).round(),
                    " in #ms",
                );
            }
        }
        self.text += "\n";
        Rates {
            down,
            up,
            rtt_ms,
            is_policed,
        }
    }

    /// Returns whether there are downloads.
    fn flows(&mut self, rng: &mut ChaCha8Rng, down_mbit: f64, up_mbit: f64) -> bool {
        let flows = log_uniform(rng, 1.0..MAX_FLOWS + 1.0).floor();
        let most_chats = (up_mbit * LIGHT_SHARE / CHAT_MBIT - 1.0).max(0.0);
        let chats = (flows * rng.random_range(0.0..0.2)).min(most_chats).floor();
        let fetches = (flows * rng.random_range(0.0..0.4)).round();
        let bulk = flows - chats - fetches;
        let upward = [0.0, 0.0, 0.1, 0.3, 0.5, 1.0].choose(rng);
        let uploads = (bulk * upward.unwrap_or(&0.0)).round();
        self.key("downloads", bulk - uploads, "# down");
        self.key("uploads", uploads, ", # up");
        self.key("chats", chats + 1.0, ", # chat");
        self.key("fetches", fetches, ", # fetch");
        let size = log_uniform(rng, 5.0..200.0).round() * 1e3;
        let interval_ms = fetches * size * 8e-3 / (down_mbit * LIGHT_SHARE);
        self.key("fetch_size", size, "");
        self.key(
            "fetch_every_ms",
            interval_ms.clamp(300.0, 3.6e6).round(),
            "",
        );
        bulk > uploads
    }

    fn datagrams(&mut self, rng: &mut ChaCha8Rng, up_mbit: f64) {
        let most_calls = (up_mbit * LIGHT_SHARE / CALL_MBIT).floor();
        if rng.random_bool(0.5) && most_calls >= 1.0 {
            self.key(
                "calls",
                most_calls.min(rng.random_range(1..=4).into()),
                ", # call",
            );
        }
        if rng.random_bool(0.2) {
            let mbit = (up_mbit * rng.random_range(0.05..0.3)).clamp(0.1, 12.0);
            self.key("videos", 1.0, "");
            self.key("video_mbit", tenths(mbit), ", video #M");
        }
    }

    /// One path changes its rate or its loss, at some time before `latest_s`.
    fn event(&mut self, rng: &mut ChaCha8Rng, paths: &[Rates], latest_s: f64) {
        let index = rng.random_range(0..paths.len());
        _ = writeln!(self.text, "[[event]]\npath = \"path{}\"", index + 1);
        _ = write!(self.summary, " | {}", index + 1);
        self.key("at_s", tenths(rng.random_range(1.0..latest_s)), " at #s");
        if paths[index].is_policed || rng.random_bool(0.3) {
            self.text += "action = \"loss\"\n";
            self.key("loss", random_loss(rng), " loses #");
        } else {
            let mbit = paths[index].down * log_uniform(rng, 0.2..3.0);
            let keep_queue = rng.random_bool(0.5);
            _ = writeln!(self.text, "action = \"rate\"\nkeep_queue = {keep_queue}");
            self.key(
                "rate_mbit",
                tenths(mbit.clamp(RATE_MBIT.start, RATE_MBIT.end)),
                " to #M",
            );
        }
        self.text += "\n";
    }
}

fn random_loss(rng: &mut ChaCha8Rng) -> f64 {
    log_uniform(rng, 1.0..20.0).round() / 1e3
}

fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}
