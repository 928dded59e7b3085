//! Scenarios: the links, what happens to them and the traffic, for `sim` and `compare` alike.

mod built_in;
mod caps;
mod file;
mod limit;
mod neighbours;
mod origin;
mod radio;
mod source;
mod tcp;
#[cfg(test)]
mod tests;
mod workload;
mod workload_file;

use std::{path::Path, time::Duration};

use anyhow::bail;
use mpstack_core::CongestionControl;
use mpstack_sim::{DelayTrace, LinkConfig, Trace};

pub use built_in::{BUILT_IN, print_built_in};
pub(crate) use limit::{FRAME_BYTES, frames_ms};
pub use neighbours::{Load, Rival};
pub use origin::Origin;
pub use source::read_trace;
pub use tcp::Tcp;
pub use workload::{Bulk, Burst, Cadence, Dash, Household, Objects, Page, QuicControl, Workload};

/// One experiment.
#[derive(Clone, Debug, PartialEq)]
pub struct Scenario {
    /// The built-in name, or the file's name without its extension.
    pub name: String,
    /// The seed of the first run.
    pub seed: u64,
    /// How many seeds to simulate; see [`Scenario::run_count`].
    pub runs: Option<u32>,
    /// The congestion control of both ends; `None` is the stack's default.
    pub cc: Option<CongestionControl>,
    /// One to eight paths. The first opens the connection.
    pub paths: Vec<PathSpec>,
    /// One more link that all paths cross, as modems in one cell do.
    pub bottleneck: Option<Bottleneck>,
    /// Changes to the paths, in order of time.
    pub events: Vec<Event>,
    /// Other people's transfers on the paths.
    pub rivals: Vec<Rival>,
    /// Clients beside the first, which share its links and its server.
    pub clients: Vec<Load>,
    /// The traffic; see [`Scenario::workloads`].
    pub workload: Option<Workload>,
    /// A fixed send buffer in bytes, in place of a self-tuning one.
    pub send_buffer: Option<usize>,
    /// A fixed receive buffer in bytes, in place of a self-tuning one.
    pub receive_buffer: Option<usize>,
    /// How the simulated hosts differ from mpstack's defaults.
    pub tcp: Tcp,
    /// Where the server gets its objects, if it does not have them at once.
    pub origin: Option<Origin>,
}

/// One link between the client and the server.
#[derive(Clone, Debug, PartialEq)]
pub struct PathSpec {
    /// Any text that the user chose.
    pub name: String,
    /// The rate in each direction that has no trace. Without one in the file, the trace's mean.
    pub rate_mbit: f64,
    /// The rate towards the server, where that differs.
    pub up_mbit: Option<f64>,
    /// The round trip's propagation delay.
    pub rtt_ms: f64,
    /// The length of the drop-tail queue in each direction.
    pub queue_ms: f64,
    /// That length in frames, in place of `queue_ms`.
    pub queue_packets: Option<usize>,
    /// Whether CoDel manages the queues.
    pub codel: bool,
    /// The probability of losing a packet, each way.
    pub loss: f64,
    /// The mean length of a burst of loss. With 0, packets are lost independently.
    pub loss_burst_ms: f64,
    /// A token bucket in front of each queue.
    pub policer: Option<Policer>,
    /// The interval between transmission grants, each way, as on a cellular link. With 0, frames
    /// may leave at any time.
    pub grant_ms: f64,
    /// The deviation of the delay towards the client.
    pub jitter_ms: f64,
    /// Recorded capacity towards the client.
    pub trace: Option<Trace>,
    /// Recorded capacity towards the server.
    pub trace_up: Option<Trace>,
    /// Recorded delay towards the client and towards the server, beyond half of `rtt_ms`.
    pub delays: [Option<DelayTrace>; 2],
    /// Whether the path carries data only while every other has failed.
    pub backup: bool,
}

/// A link without delay, next to the server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bottleneck {
    /// The rate towards the client.
    pub down_mbit: f64,
    /// The rate towards the server.
    pub up_mbit: f64,
    /// The length of the drop-tail queue in each direction.
    pub queue_ms: f64,
}

impl Bottleneck {
    /// The link towards the client, and the one towards the server.
    pub fn links(self) -> [LinkConfig; 2] {
        [self.down_mbit, self.up_mbit]
            .map(|mbit| LinkConfig::new(mbit).queue(from_millis(self.queue_ms)))
    }
}

/// A path's token buckets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Policer {
    /// The rate towards the client.
    pub down_mbit: f64,
    /// The rate towards the server.
    pub up_mbit: f64,
    /// The size of each bucket.
    pub bytes: usize,
}

/// A change to one path.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// The time since the workload started, untimed objects included.
    pub at: Duration,
    /// An index into [`Scenario::paths`].
    pub path: usize,
    /// What happens.
    pub action: Action,
}

/// What an [`Event`] does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// The path silently drops everything.
    Cut,
    /// A cut ends.
    Mend,
    /// The path runs at this many Mbit/s from now on.
    Rate(f64),
    /// A new rate for either direction or both.
    Rates {
        /// Towards the client.
        down_mbit: Option<f64>,
        /// Towards the server.
        up_mbit: Option<f64>,
        /// Whether the queues keep their size in bytes. Otherwise they keep it in milliseconds.
        keep_queue: bool,
    },
    /// The path loses this share of its packets from now on, each way.
    Loss(f64),
}

impl Action {
    /// Applies the action to a link, using the rate towards the client.
    pub fn apply<P: Clone>(self, now: Duration, link: &mut mpstack_sim::Link<P>) {
        match self {
            Self::Cut => link.cut(),
            Self::Mend => link.mend(),
            _ => link.reconfigure(now, |link| self.change(false, link)),
        }
    }

    /// The settings of one direction after this. A cut is not among a link's settings.
    pub fn change(self, upload: bool, link: LinkConfig) -> LinkConfig {
        match self {
            Self::Cut | Self::Mend => link,
            Self::Rate(mbit) => link.rate(mbit),
            Self::Rates {
                down_mbit,
                up_mbit,
                keep_queue,
            } => match if upload { up_mbit } else { down_mbit } {
                Some(mbit) if keep_queue => link.fixed_queue().rate(mbit),
                Some(mbit) => link.rate(mbit),
                None => link,
            },
            Self::Loss(share) => link.loss(share),
        }
    }
}

impl Scenario {
    /// A scenario with seed 1, default settings, no events and the standard workloads.
    pub fn new(name: impl Into<String>, paths: Vec<PathSpec>) -> Self {
        Self {
            name: name.into(),
            seed: 1,
            runs: None,
            cc: None,
            paths,
            bottleneck: None,
            events: Vec::new(),
            rivals: Vec::new(),
            clients: Vec::new(),
            workload: None,
            send_buffer: None,
            receive_buffer: None,
            tcp: Tcp::default(),
            origin: None,
        }
    }

    /// Reads a scenario file or, if there is no such file, the built-in scenario of that name.
    /// An error names the file, the line and the cause.
    pub fn load(file_or_name: impl AsRef<Path>) -> anyhow::Result<Self> {
        let path = file_or_name.as_ref();
        if !path.is_file()
            && let Some(scenario) = path.to_str().and_then(Self::built_in)
        {
            return Ok(scenario);
        }
        if !path.exists() {
            let (path, names) = (path.display(), built_in::names());
            bail!("{path}: no such file, and not a built-in scenario ({names})");
        }
        Self::parse(&source::read_scenario(path)?, path)
    }

    /// Parses a scenario's text. `file` names it in errors, and traces are relative to it.
    pub fn parse(text: &str, file: &Path) -> anyhow::Result<Self> {
        file::parse(&source::Source::new(text, file))
    }

    /// The built-in scenario of this name.
    pub fn built_in(name: &str) -> Option<Self> {
        let (name, text) = built_in::find(name)?;
        Some(Self::parse(text, Path::new(name)).expect("built-in scenarios are valid"))
    }

    /// Every built-in scenario.
    pub fn all_built_in() -> Vec<Self> {
        let scenarios = BUILT_IN.iter().filter_map(|(name, _)| Self::built_in(name));
        scenarios.collect()
    }

    /// The scenario's workload or, if it has none, [`Workload::standard`].
    pub fn workloads(&self) -> Vec<Workload> {
        match &self.workload {
            Some(workload) => vec![workload.clone()],
            None => Workload::standard(),
        }
    }

    /// How many seeds to simulate. By default five if a path has random loss or jitter, else one.
    pub fn run_count(&self) -> u32 {
        let loses = |event: &Event| matches!(event.action, Action::Loss(_));
        let is_random = self.paths.iter().any(PathSpec::is_random) || self.events.iter().any(loses);
        self.runs.unwrap_or(if is_random { 5 } else { 1 })
    }

    /// How much of a bulk transfer's start its goodput leaves out: a fifth, for slow start, unless
    /// events or traces make every part of the run different.
    pub fn ramp(&self, bulk: &Bulk) -> Duration {
        match self.changes_over_time() {
            true => Duration::ZERO,
            false => bulk.duration / 5,
        }
    }

    fn changes_over_time(&self) -> bool {
        let has_trace = |path: &PathSpec| {
            path.trace_period(false)
                .or(path.trace_period(true))
                .is_some()
        };
        !self.events.is_empty() || self.paths.iter().any(has_trace)
    }

    /// Checks what no single key shows: the total bytes and samples of all runs, and that further
    /// clients have a workload of many flows.
    pub fn check_size(&self) -> anyhow::Result<()> {
        for workload in self.workloads() {
            let (bytes, samples) = match &workload {
                Workload::Bulk(bulk) => {
                    let megabits = self.capacity_mbit(bulk.upload) * bulk.duration.as_secs_f64();
                    (megabits * 1e6 / 8.0, 0.0)
                }
                Workload::Objects(objects) => (0.0, objects.count.into()),
                Workload::Page(page) => (0.0, f64::from(page.count) * page.sizes.len() as f64),
                Workload::Dash(dash) => (0.0, dash.duration.div_duration_f64(dash.chunk)),
                Workload::Household(household) => {
                    let seconds = (household.settle + household.duration).as_secs_f64();
                    let mbit = self.capacity_mbit(false) + self.capacity_mbit(true);
                    (mbit * seconds * 1e6 / 8.0, household.exchanges())
                }
                Workload::Burst(burst) => (0.0, f64::from(burst.count) * burst.connections as f64),
            };
            if !self.clients.is_empty() && !workload.has_many_flows() {
                bail!("[[client]] needs a workload of kind \"household\" or \"burst\"");
            }
            if bytes > caps::MAX_TOTAL_BYTES {
                bail!("at these rates, a {workload} moves more than the limit of 100 GB");
            }
            if samples * f64::from(self.run_count()) > caps::MAX_OBJECTS as f64 {
                bail!("all runs together time more than the limit of 1,000,000 objects");
            }
        }
        Ok(())
    }
}

impl PathSpec {
    /// A clean path with a 50 ms queue.
    pub fn new(name: impl Into<String>, rate_mbit: f64, rtt_ms: f64) -> Self {
        Self {
            name: name.into(),
            rate_mbit,
            up_mbit: None,
            rtt_ms,
            queue_ms: 50.0,
            queue_packets: None,
            codel: false,
            loss: 0.0,
            loss_burst_ms: 0.0,
            policer: None,
            grant_ms: 0.0,
            jitter_ms: 0.0,
            trace: None,
            trace_up: None,
            delays: [None, None],
            backup: false,
        }
    }

    /// The link towards the client, starting `trace_offset` into its trace if it has one.
    pub fn downlink(&self, trace_offset: Duration) -> LinkConfig {
        self.link(false, trace_offset)
            .jitter(from_millis(self.jitter_ms))
    }

    /// The link towards the server, starting `trace_offset` into its trace if it has one.
    pub fn uplink(&self, trace_offset: Duration) -> LinkConfig {
        self.link(true, trace_offset)
    }

    fn link(&self, upload: bool, trace_offset: Duration) -> LinkConfig {
        let (trace, mbit) = match upload {
            true => (&self.trace_up, self.up_mbit.unwrap_or(self.rate_mbit)),
            false => (&self.trace, self.rate_mbit),
        };
        let mut link = match trace {
            Some(trace) => LinkConfig::from_trace(trace.clone(), trace_offset),
            None => LinkConfig::new(mbit),
        };
        if let Some(policer) = self.policer {
            let mbit = if upload {
                policer.up_mbit
            } else {
                policer.down_mbit
            };
            link = link.policer(mbit, policer.bytes);
        }
        if let Some(delays) = &self.delays[usize::from(upload)] {
            link = link.delays(delays.clone(), trace_offset);
        }
        link = match self.queue_packets {
            Some(packets) => link.queue_packets(packets),
            None => link.queue(from_millis(self.queue_ms)),
        };
        link.delay(from_millis(self.rtt_ms / 2.0))
            .codel(self.codel)
            .loss(self.loss)
            .loss_bursts(from_millis(self.loss_burst_ms))
            .grants(from_millis(self.grant_ms))
    }

    /// After how long one direction's trace repeats: that of its capacity, or else of its delay.
    pub fn trace_period(&self, upload: bool) -> Option<Duration> {
        let capacity = if upload { &self.trace_up } else { &self.trace };
        let delays = self.delays[usize::from(upload)].as_ref();
        (capacity.as_ref().map(Trace::duration)).or(delays.map(DelayTrace::duration))
    }

    fn is_random(&self) -> bool {
        self.loss > 0.0 || self.jitter_ms > 0.0
    }
}

fn from_millis(millis: f64) -> Duration {
    Duration::from_secs_f64(millis / 1e3)
}
