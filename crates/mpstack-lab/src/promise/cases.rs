//! Random homes: two or three links of the kinds that people bond, a fault, and a mix of traffic.

use std::{fmt::Write, ops::Range};

use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;

use crate::scenario::frames_ms;

const SETTLE_S: f64 = 6.0;
const SECONDS: f64 = 14.0;

/// A kind of link. Ranges are drawn from uniformly in their logarithm.
struct Kind {
    name: &'static str,
    down_mbit: Range<f64>,
    /// The rate down over the rate up.
    asymmetry: Range<f64>,
    rtt_ms: Range<f64>,
    queue_ms: Range<f64>,
    /// One of these is added to the path.
    habits: &'static [&'static str],
}

const KINDS: [Kind; 6] = [
    Kind {
        name: "dsl",
        down_mbit: 2.0..40.0,
        asymmetry: 3.0..12.0,
        rtt_ms: 10.0..40.0,
        queue_ms: 30.0..500.0,
        habits: &["", "", "codel = true"],
    },
    Kind {
        name: "cable",
        down_mbit: 15.0..80.0,
        asymmetry: 4.0..12.0,
        rtt_ms: 10.0..30.0,
        queue_ms: 30.0..300.0,
        habits: &["grant_ms = 2", "grant_ms = 4", "codel = true"],
    },
    Kind {
        name: "lte",
        down_mbit: 3.0..50.0,
        asymmetry: 2.0..6.0,
        rtt_ms: 30.0..90.0,
        queue_ms: 200.0..1000.0,
        habits: &[
            "radio = \"lte\"",
            "grant_ms = 8",
            "jitter_ms = 5",
            "wander_ms = 25",
        ],
    },
    Kind {
        name: "starlink",
        down_mbit: 25.0..80.0,
        asymmetry: 4.0..8.0,
        rtt_ms: 22.0..150.0,
        queue_ms: 80.0..250.0,
        habits: &["radio = \"starlink\""],
    },
    Kind {
        name: "wifi",
        down_mbit: 4.0..40.0,
        asymmetry: 1.0..3.0,
        rtt_ms: 8.0..50.0,
        queue_ms: 30.0..200.0,
        habits: &[
            "loss = 0.003",
            "loss = 0.01\nloss_burst_ms = 15",
            "jitter_ms = 3",
        ],
    },
    Kind {
        name: "weak",
        down_mbit: 0.2..4.0,
        asymmetry: 1.0..2.0,
        rtt_ms: 40.0..600.0,
        queue_ms: 300.0..3000.0,
        habits: &["", "loss = 0.02", "jitter_ms = 20"],
    },
];

/// The scenario file of one case.
pub(super) fn draw(seed: u32, index: u32) -> String {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed.into());
    rng.set_stream(index.into());
    let mut text = format!("seed = {}\nruns = 1\n", rng.random::<u32>());
    let (mut names, mut best_up) = (Vec::new(), 0.0_f64);
    for number in 1..=rng.random_range(2..=3) {
        // A home's first link is never the weak one.
        let kind = &KINDS[rng.random_range(0..KINDS.len() - usize::from(number == 1))];
        let (name, down) = (
            format!("{}{number}", kind.name),
            spread(rng, &kind.down_mbit),
        );
        let (up, rtt) = (
            down / spread(rng, &kind.asymmetry),
            spread(rng, &kind.rtt_ms),
        );
        let queue = spread(rng, &kind.queue_ms).max(frames_ms(10.0, up));
        _ = writeln!(
            text,
            "\n[[path]]\nname = \"{name}\"\nrate_mbit = {down:.2}\nup_mbit = {up:.2}\nrtt_ms = {rtt:.0}\nqueue_ms = {queue:.0}\n{}",
            kind.habits.choose(rng).unwrap_or(&"")
        );
        names.push(name);
        best_up = best_up.max(up);
    }
    let name = &names[rng.random_range(0..names.len())];
    text + &fault(rng, name) + &traffic(rng, best_up)
}

fn fault(rng: &mut ChaCha8Rng, path: &str) -> String {
    let event = |at: f64, action: &str| {
        format!("\n[[event]]\nat_s = {at:.1}\npath = \"{path}\"\naction = {action}\n")
    };
    let at = rng.random_range(SETTLE_S..SETTLE_S + SECONDS / 2.0);
    match rng.random_range(0..10) {
        0 | 1 => event(at, "\"cut\"") + &event(at + rng.random_range(0.5..5.0), "\"mend\""),
        2 => event(
            at,
            &format!("\"rate\"\nrate_mbit = {:.2}", spread(rng, &(0.5..20.0))),
        ),
        3 => event(
            at,
            &format!("\"loss\"\nloss = {:.3}", spread(rng, &(0.005..0.1))),
        ),
        4 => format!(
            "\n[[rival]]\npath = \"{path}\"\nupload = {}\n",
            rng.random_bool(0.4)
        ),
        _ => String::new(),
    }
}

/// Calls and videos fit the best uplink, so that some link alone has a chance with them.
fn traffic(rng: &mut ChaCha8Rng, up_mbit: f64) -> String {
    let mut text =
        format!("\n[workload]\nkind = \"household\"\nsettle_s = {SETTLE_S}\nseconds = {SECONDS}\n");
    let (downloads, uploads) = (rng.random_range(1..=8), rng.random_range(1..=3));
    let (downloads, uploads, quic) = match rng.random_range(0..8) {
        0 => (0, 0, ""),
        1 | 2 => (downloads, 0, ""),
        3 | 4 => (downloads, uploads, ""),
        5 | 6 => (0, 0, "quic_downloads"),
        _ => (0, 0, "quic_uploads"),
    };
    _ = writeln!(text, "downloads = {downloads}\nuploads = {uploads}");
    if !quic.is_empty() {
        let control = if rng.random() { "cubic" } else { "hystart" };
        _ = writeln!(text, "{quic} = 1\nquic_cc = \"{control}\"");
    }
    _ = writeln!(
        text,
        "fetches = {}\nfetch_size = 30000\nfetch_every_ms = 700",
        rng.random_range(0..=1)
    );
    let mbit = (up_mbit * rng.random_range(0.15..0.5)).clamp(0.1, 4.0);
    _ = match rng.random_range(0..6) {
        0 | 1 => writeln!(text, "webrtc = 1\nwebrtc_mbit = {mbit:.2}"),
        2 => writeln!(text, "calls = 1"),
        3 => writeln!(
            text,
            "videos = 1\nvideo_mbit = {mbit:.2}\nkey_frame_bytes = {:.0}",
            mbit * 2e4
        ),
        _ => Ok(()),
    };
    text
}

fn spread(rng: &mut ChaCha8Rng, range: &Range<f64>) -> f64 {
    rng.random_range(range.start.ln()..range.end.ln()).exp()
}
