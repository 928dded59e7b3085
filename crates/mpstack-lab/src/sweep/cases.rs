//! The link sets of a sweep. Each is the text of a scenario file, so it can be run again alone.

use std::{
    fmt::Write,
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use mpstack_core::CongestionControl;
use rand::{Rng, SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;

use crate::scenario::{frames_ms, read_trace};

/// Real links have queues of at least this many frames.
pub(super) const MIN_QUEUE_FRAMES: f64 = 10.0;
const TRACE_OBJECT_BYTES: u64 = 60_000;
/// Every ordered pair is a case, so this makes 2,450.
const MAX_TRACES: usize = 50;
const PAGE_OBJECTS: usize = 20;
const CHANGING_SECONDS: u32 = 20;

/// What happens on a random link set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Group {
    /// Objects, one after another
    Steady,
    /// The same while links are cut and change their rates
    Changing,
    /// The objects of a multiplexed page
    Pages,
    /// Many flows of mixed kinds, on links with every feature
    Households,
}

impl Group {
    /// Its heading in the results.
    pub fn title(self) -> &'static str {
        match self {
            Self::Steady => "random link sets",
            Self::Changing => "changing link sets",
            Self::Pages => "pages on random link sets",
            Self::Households => "random households",
        }
    }
}

/// One link set with its workload.
#[derive(Clone, Debug)]
pub struct Case {
    /// `set-N`, `changing-N`, `page-N` or `household-N` for a random set, `pair-N` for two traces.
    pub name: String,
    /// Its links and objects in one line.
    pub summary: String,
    /// The scenario file.
    pub text: String,
}

/// What the cases of a sweep have in common.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    /// Another seed gives other cases.
    pub seed: u64,
    /// For every scheduler and for plain TCP.
    pub cc: CongestionControl,
    /// Timed objects in a random set. Trace pairs get five times as many, to cover more of them.
    pub count: u32,
}

struct RandomPath {
    mbit: f64,
    rtt_ms: f64,
    queue_ms: f64,
    loss: f64,
}

impl Recipe {
    /// Two to four paths of 1-500 Mbit/s and 5-700 ms, and objects of 10 kB to 1 MB.
    pub fn random_set(&self, group: Group, index: u32) -> Case {
        let mut rng = self.rng(index.into());
        let size = log_uniform(&mut rng, 10.0..1000.0).round() * 1e3;
        let mut paths: Vec<_> = (0..rng.random_range(2..=4))
            .map(|_| RandomPath::new(&mut rng))
            .collect();

        let alone_ms = |path: &RandomPath| path.rtt_ms + size * 8e-3 / path.mbit;
        paths.sort_by(|a, b| alone_ms(a).total_cmp(&alone_ms(b)));
        if index % 2 == 1 {
            paths.reverse();
        }
        paths[1..].shuffle(&mut rng);

        let mut text = self.header(&mut rng);
        let mut summary = format!("{} kB", size / 1e3);
        for path in &paths {
            path.describe(&mut text, &mut summary);
        }
        let prefix = match group {
            Group::Steady => {
                text += &objects(size as u64, self.count);
                "set"
            }
            Group::Changing => {
                text += &changes(&mut rng, &paths);
                text += &objects(size as u64, self.count * 2);
                "changing"
            }
            Group::Pages => {
                text += &page(&mut rng, size, self.count.div_ceil(2));
                "page"
            }
            Group::Households => return self.household(index),
        };
        Case {
            name: format!("{prefix}-{index}"),
            summary,
            text,
        }
    }

    /// Every ordered pair of the traces in a folder, with RTTs of 20-100 ms, 500 ms queues and
    /// 60 kB objects. `NAME.up` is the uplink of `NAME.down`.
    pub fn trace_pairs(&self, folder: &Path) -> Result<Vec<Case>> {
        let traces = traces_in(folder).with_context(|| folder.display().to_string())?;
        let pairs = traces
            .iter()
            .flat_map(|a| traces.iter().map(move |b| [a, b]));
        let cases = pairs
            .filter(|[a, b]| a != b)
            .enumerate()
            .map(|(index, pair)| {
                let mut rng = self.rng(u64::MAX - index as u64);
                let (mut links, mut summary) =
                    (String::new(), format!("{} kB", TRACE_OBJECT_BYTES / 1000));
                for trace in pair {
                    let quoted = |path: &Path| toml::Value::from(path.to_string_lossy().as_ref());
                    let rtt_ms = rng.random_range(20..=100);
                    _ = writeln!(
                        links,
                        "[[path]]\ntrace = {}\nrtt_ms = {rtt_ms}\nqueue_ms = 500",
                        quoted(trace)
                    );
                    if let Some(up) = sibling(trace, "down", "up") {
                        _ = writeln!(links, "trace_up = {}", quoted(&up));
                    }
                    links.push('\n');
                    _ = write!(
                        summary,
                        " | {} {rtt_ms}ms",
                        trace.file_name().unwrap_or_default().display()
                    );
                }
                let text =
                    self.header(&mut rng) + &links + &objects(TRACE_OBJECT_BYTES, self.count * 5);
                let name = format!("pair-{index}");
                Case {
                    name,
                    summary,
                    text,
                }
            });
        Ok(cases.collect())
    }

    pub(super) fn rng(&self, stream: u64) -> ChaCha8Rng {
        let mut rng = ChaCha8Rng::seed_from_u64(self.seed);
        rng.set_stream(stream);
        rng
    }

    pub(super) fn header(&self, rng: &mut ChaCha8Rng) -> String {
        let (seed, cc) = (rng.random::<u32>(), self.cc);
        format!("seed = {seed}\nruns = 1\ncc = \"{cc}\"\n\n")
    }
}

fn objects(size: u64, count: u32) -> String {
    format!(
        "[workload]\nkind = \"objects\"\nsize = {size}\ncount = {count}\nwarm = 3\ngap_ms = 150\n"
    )
}

/// A page of about `size` bytes in all.
fn page(rng: &mut ChaCha8Rng, size: f64, count: u32) -> String {
    let weights = [(); PAGE_OBJECTS].map(|()| log_uniform(rng, 1.0..100.0));
    let total: f64 = weights.iter().sum();
    let sizes = weights.map(|weight| (size * weight / total).ceil() as u64);
    format!(
        "[workload]\nkind = \"page\"\nsizes = {sizes:?}\ncount = {count}\nwarm = 3\ngap_ms = 150\n"
    )
}

/// In each second one path is cut for a while, or takes a rate within ten times of its first.
fn changes(rng: &mut ChaCha8Rng, paths: &[RandomPath]) -> String {
    let mut events = String::new();
    for second in 1..=CHANGING_SECONDS {
        let index = rng.random_range(0..paths.len());
        let mut event = |at_s: f64, action: &str| {
            let path = index + 1;
            _ = writeln!(
                events,
                "[[event]]\nat_s = {at_s:.3}\npath = \"path{path}\"\n{action}\n"
            );
        };
        let at_s = f64::from(second);
        if rng.random_bool(0.5) {
            event(at_s, "action = \"cut\"");
            event(at_s + rng.random_range(0.1..0.9), "action = \"mend\"");
        } else {
            let mbit = (paths[index].mbit * log_uniform(rng, 0.1..10.0)).clamp(1.0, 500.0);
            event(at_s, &format!("action = \"rate\"\nrate_mbit = {mbit:.1}"));
        }
    }
    events
}

impl RandomPath {
    fn new(rng: &mut ChaCha8Rng) -> Self {
        let mbit = (log_uniform(rng, 1.0..500.0) * 10.0).round() / 10.0;
        let rtt_ms = log_uniform(rng, 5.0..700.0).round();
        let queue_ms = match rng.random_range(0..3) {
            0 => rtt_ms * rng.random_range(0.1..0.5),
            1 => rtt_ms * rng.random_range(0.5..2.0),
            _ => rtt_ms.max(200.0) * rng.random_range(2.0..5.0),
        };
        let is_lossy = rng.random_bool(0.5);
        Self {
            mbit,
            rtt_ms,
            queue_ms: f64::max(queue_ms, frames_ms(MIN_QUEUE_FRAMES, mbit)).ceil(),
            loss: if is_lossy {
                f64::from(rng.random_range(1..=20)) / 1e3
            } else {
                0.0
            },
        }
    }

    fn describe(&self, text: &mut String, summary: &mut String) {
        let Self {
            mbit,
            rtt_ms,
            queue_ms,
            loss,
        } = self;
        _ = writeln!(
            text,
            "[[path]]\nrate_mbit = {mbit}\nrtt_ms = {rtt_ms}\nqueue_ms = {queue_ms}\nloss = {loss}\n"
        );
        _ = write!(summary, " | {mbit}M {rtt_ms}ms q{queue_ms}");
        if *loss > 0.0 {
            _ = write!(summary, " {:.1}%", loss * 100.0);
        }
    }
}

pub(super) fn log_uniform(rng: &mut ChaCha8Rng, range: Range<f64>) -> f64 {
    rng.random_range(range.start.ln()..range.end.ln()).exp()
}

/// The file beside `path` that has the extension `to` where `path` has `from`.
fn sibling(path: &Path, from: &str, to: &str) -> Option<PathBuf> {
    let other = path.with_extension(to);
    (path.extension()? == from && other.is_file()).then_some(other)
}

fn traces_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(folder.canonicalize()?)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<Result<Vec<_>>>()?;
    paths.sort();
    paths.retain(|path| path.is_file() && sibling(path, "up", "down").is_none());
    paths.retain(|path| {
        read_trace(path)
            .inspect_err(|error| eprintln!("skipping {error:#}"))
            .is_ok()
    });
    let found = paths.len();
    ensure!(
        (2..=MAX_TRACES).contains(&found),
        "a sweep needs 2 to {MAX_TRACES} traces, and this folder has {found}"
    );
    Ok(paths)
}
