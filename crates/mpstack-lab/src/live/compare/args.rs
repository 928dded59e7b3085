//! The command line of `compare`.

use std::fs;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use mpstack_core::CongestionControl;
use mpstack_sched::SchedulerKind;

use super::cases;
use super::contender::Kind;
use crate::scenario::Household;

/// The options of `compare`.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct CompareArgs {
    /// Scenario files or built-in names [default: each workload's built-in scenarios]
    #[arg(value_name = "FILE")]
    pub(crate) scenarios: Vec<PathBuf>,
    /// Print JSON in place of tables
    #[arg(long)]
    pub(crate) json: bool,
    /// Also draw the mean object times as a bar chart
    #[arg(long, value_name = "FILE")]
    pub(crate) svg: Option<PathBuf>,
    /// The schedulers for mpstackd to try [default: its default]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub(crate) scheduler: Vec<SchedulerKind>,
    /// The congestion controls for mpstackd to try [default: the scenario's, or its default]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub(crate) cc: Vec<CongestionControl>,
    /// The kernel's congestion control [default: the scenario's, or bbr if the kernel has it]
    #[arg(long, value_name = "NAME")]
    pub(crate) linux_cc: Option<String>,
    /// More flags for both daemons, such as "--offload off"
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    pub(crate) daemon_flags: Option<String>,
    /// The daemon to run [default: the mpstackd beside this program, or on PATH]
    #[arg(long, value_name = "FILE", value_parser = full_path)]
    pub(crate) mpstackd: Option<String>,
    /// Who runs [default: tcp,linux,mpstack; for many flows, linux,mpstack]
    #[arg(long, value_name = "KIND", value_delimiter = ',', ignore_case = true)]
    pub(crate) contenders: Vec<Kind>,
    /// What to run in place of the scenario's workload: object sizes (22000, 150k, 1M), objects
    /// (the three standard sizes), piecemeal, bulk, upload, failover, load, fairness, aggregation,
    /// call, video, frames, quic, quic-upload
    #[arg(long, value_name = "WHAT", value_delimiter = ',')]
    pub(crate) workload: Vec<Choice>,
    /// Run households in place of the scenario's workload: `8` is eight downloads, and `8+4` adds
    /// four uploads
    #[arg(long, value_name = "DOWN[+UP],...", value_delimiter = ',')]
    pub(crate) household: Vec<Household>,
    /// Run bursts of this many new connections of 30 kB in place of the scenario's workload
    #[arg(long, value_name = "CONNECTIONS", value_parser = value_parser!(u16).range(1..=1000))]
    pub(crate) burst: Option<u16>,
    /// Run and judge named loads on their own links: a name, its start (`quic-up`), `tcp`,
    /// `datagrams` or `all`
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = cases::parse_name)]
    pub(crate) case: Vec<String>,
    /// Timed objects or bursts in each trial
    #[arg(long, value_parser = value_parser!(u32).range(1..=100_000))]
    pub(crate) count: Option<u32>,
    /// The length of each bulk transfer, and of a household's timed part
    #[arg(long, value_parser = value_parser!(u64).range(1..=3_600))]
    pub(crate) seconds: Option<u64>,
    /// Have the web server write each response's head and body in separate calls
    #[arg(long)]
    pub(crate) split_head: bool,
    /// Add a scenario of two Mahimahi traces, at 40 and 60 ms, with 60 kB objects; repeatable
    #[arg(long, num_args = 2, value_names = ["FIRST", "SECOND"])]
    pub(crate) traces: Vec<PathBuf>,
    /// Judge the figures against mpstack's targets, and fail on a miss. Unless narrowed by other
    /// options, this runs every workload and contender that a target needs
    #[arg(long)]
    pub(crate) targets: bool,
    /// Run at most this many trials at once [default: as many as the cores allow]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    pub(crate) jobs: Option<u16>,
}

/// A value of `--workload`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Size(u64),
    Objects,
    Piecemeal,
    Bulk,
    Upload,
    Failover,
    Load,
    Fairness,
    Aggregation,
    Call,
    Video,
    Frames,
    Quic { upload: bool },
}

impl FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        Ok(match text.as_str() {
            "objects" => Self::Objects,
            "piecemeal" => Self::Piecemeal,
            "bulk" => Self::Bulk,
            "upload" => Self::Upload,
            "failover" => Self::Failover,
            "load" => Self::Load,
            "aggregation" => Self::Aggregation,
            "call" => Self::Call,
            "video" => Self::Video,
            "frames" => Self::Frames,
            "quic" => Self::Quic { upload: false },
            "quic-upload" => Self::Quic { upload: true },
            "fairness" => Self::Fairness,
            size => {
                let size = size.trim_end_matches('b');
                let units = [("k", 1e3), ("m", 1e6), ("g", 1e9), ("", 1.0)].into_iter();
                let mut sizes = units.filter_map(|(suffix, unit)| {
                    Some(size.strip_suffix(suffix)?.parse::<f64>().ok()? * unit)
                });
                let size = sizes.find(|size| (1.0..=1e10).contains(size));
                Self::Size(size.ok_or(
                    "expected a size from 1 to 10G, objects, piecemeal, bulk, upload, failover, load, fairness, aggregation, call, video, frames, quic or quic-upload",
                )? as u64)
            }
        })
    }
}

fn full_path(text: &str) -> Result<String> {
    let path = fs::canonicalize(text)?;
    ensure!(path.is_file(), "it is not a file");
    Ok(path.to_str().context("its path is not UTF-8")?.into())
}
