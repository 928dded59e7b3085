//! `bench`: two `mpstackd` on bare links, beside Linux's MPTCP behind a plain proxy at each end.

mod chain;
mod measure;
mod report;
mod router;

use std::io::Write;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};
use indicatif::ProgressBar;
use mpstack_sched::SchedulerKind;

use super::testbed::{acquire_privilege, find_tool, raise_descriptor_limit};
use crate::target::Target::{self, AtLeast, AtMost};
use chain::{Chain, ChainKind};
use report::Figure;

const PEER: &str = "Linux + proxies";
const OURS: &str = "mpstack";
const CROWD: usize = 64;

/// The options of `bench`.
#[derive(Clone, Debug, clap::Args)]
pub struct BenchArgs {
    /// What to measure [default: everything]
    #[arg(value_name = "PART", value_delimiter = ',', ignore_case = true)]
    parts: Vec<Part>,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
    /// The schedulers that the part `schedulers` sets beside the default
    #[arg(
        long,
        value_name = "NAME",
        value_delimiter = ',',
        default_value = "sttf,sos"
    )]
    scheduler: Vec<SchedulerKind>,
    /// More flags for every daemon, such as "--workers 2"
    #[arg(
        long,
        value_name = "FLAGS",
        allow_hyphen_values = true,
        default_value = ""
    )]
    daemon_flags: String,
    /// The length of one measurement
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u64).range(1..=600))]
    seconds: u64,
    /// How often the contenders take turns; a figure is the median
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=100))]
    rounds: u32,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    /// The client's CPU time on links of a real rate, beside wireguard-go
    Router,
    /// Both daemons' memory under many flows
    Memory,
    /// Goodput and CPU time of one download
    Download,
    /// Goodput and CPU time of one upload
    Upload,
    /// 64 downloads together, beside one
    Crowd,
    /// A download with other schedulers
    Schedulers,
    /// A download in packets of 1,500 bytes, beside a bare copy loop
    NoOffload,
    /// A download through the encrypted tunnel
    Tunnel,
    /// A download and an upload from a LAN, beside SOCKS5
    Transparent,
    /// A download on the UDP carrier, beside TUN
    Carrier,
    /// A QUIC download through the tunnel, beside one without
    Quic,
    /// The time of a 200-byte exchange
    Latency,
    /// New connections a second
    Connections,
    /// The cost of 1,000 and 10,000 idle connections
    Idle,
}

/// A route under its name, and what it should reach relative to the first entry of its list in
/// each measure.
struct Entry(String, ChainKind, &'static [Target]);

/// Runs the benchmark and prints it. Fails if a target is missed.
pub fn bench(args: &BenchArgs) -> Result<()> {
    let parts = if args.parts.is_empty() {
        Part::value_variants()
    } else {
        &args.parts
    };
    acquire_privilege()?;
    find_tool("mpstackd")?;
    raise_descriptor_limit()?;

    let progress = ProgressBar::new(parts.len() as u64);
    let mut figures = Vec::new();
    for &part in parts {
        progress.tick();
        figures.extend(args.measure(part).with_context(|| format!("{part:?}"))?);
        progress.inc(1);
    }
    progress.finish_and_clear();

    let text = match args.json {
        true => format!("{:#}\n", serde_json::json!({ "figures": figures })),
        false => report::to_text(&figures),
    };
    std::io::stdout().write_all(text.as_bytes())?;
    let missed = figures.iter().filter(|figure| figure.is_missed()).count();
    ensure!(missed == 0, "{missed} figures miss their targets");
    Ok(())
}

impl BenchArgs {
    fn measure(&self, part: Part) -> Result<Vec<Figure>> {
        let time = Duration::from_secs(self.seconds);
        let daemons = |flags: &str| ChainKind::Daemons(format!("{flags} {}", self.daemon_flags));
        let ours = || Entry(OURS.into(), daemons(""), &[]);
        let peer = || Entry(PEER.into(), ChainKind::Peer, &[]);
        let download = |chain: &Chain| Ok([measure::throughput(chain, false, 1, time)?.gbit]);
        match part {
            Part::Router => router::cpu(&self.daemon_flags, 3 * time, self.rounds),
            Part::Memory => router::memory(&self.daemon_flags),
            Part::Download | Part::Upload => {
                let upload = matches!(part, Part::Upload);
                let name = if upload { "upload" } else { "download" };
                let names = [&*format!("{name}, Gbit/s"), &format!("{name}, CPU s/GB")];
                self.take_turns(names, &[peer(), ours()], |chain| {
                    let measured = measure::throughput(chain, upload, 1, time)?;
                    Ok([measured.gbit, measured.cpu_seconds_per_gb])
                })
            }
            Part::Crowd => {
                let measure = |chain: &Chain, flows| measure::throughput(chain, false, flows, time);
                let rates = self.medians(&[Chain::start(&daemons(""))?], |chain| {
                    Ok([measure(chain, 1)?.gbit, measure(chain, CROWD)?.gbit])
                })?;
                let crowd = Figure::new("a crowd, Gbit/s", &format!("{CROWD} flows"), rates[0][1]);
                Ok(vec![crowd.beside("one flow", rates[0][0])])
            }
            Part::Carrier => {
                let udp = Entry(
                    format!("{OURS} on UDP"),
                    daemons("--carrier udp"),
                    &[AtLeast(0.8)],
                );
                self.take_turns(["carriers, Gbit/s"], &[ours(), udp], download)
            }
            Part::Quic => {
                let direct = Entry("QUIC, no proxy".into(), ChainKind::Direct, &[]);
                let chain_kind = ChainKind::Tunnel(self.daemon_flags.clone());
                let tunnel = Entry(format!("{OURS} tunnel"), chain_kind, &[AtLeast(0.5)]);
                self.take_turns(["QUIC, Gbit/s"], &[direct, tunnel], |chain| {
                    Ok([measure::quic_throughput(chain, time)?.gbit])
                })
            }
            Part::Schedulers => {
                let mut entries = vec![ours()];
                for kind in &self.scheduler {
                    let chain_kind = daemons(&format!("--scheduler {kind}"));
                    entries.push(Entry(format!("{OURS} {kind}"), chain_kind, &[AtLeast(0.9)]));
                }
                self.take_turns(["schedulers, Gbit/s"], &entries, download)
            }
            Part::NoOffload => {
                let copy_loop = Entry("copy loop".into(), ChainKind::CopyLoop, &[]);
                let cards = ChainKind::DaemonsOnPlainCards(self.daemon_flags.clone());
                let cards = Entry(format!("{OURS}, plain cards"), cards, &[AtLeast(0.7)]);
                let device = Entry(format!("{OURS}, plain TUN"), daemons("--offload off"), &[]);
                self.take_turns(
                    ["no offloads, Gbit/s"],
                    &[copy_loop, cards, device],
                    download,
                )
            }
            Part::Tunnel => {
                let chain_kind = ChainKind::Tunnel(self.daemon_flags.clone());
                let tunnel = Entry(format!("{OURS} tunnel"), chain_kind, &[]);
                self.take_turns(["encrypted, Gbit/s"], &[ours(), tunnel], download)
            }
            Part::Transparent => {
                let flags = || self.daemon_flags.clone();
                let entries = [
                    Entry("SOCKS5".into(), ChainKind::Tunnel(flags()), &[]),
                    Entry("from a LAN".into(), ChainKind::Transparent(flags()), &[]),
                ];
                let names = ["way in, down, Gbit/s", "way in, up, Gbit/s"];
                self.take_turns(names, &entries, |chain| {
                    let rate = |upload| measure::throughput(chain, upload, 1, time);
                    Ok([rate(false)?.gbit, rate(true)?.gbit])
                })
            }
            Part::Latency => {
                let direct = Entry("TCP, no proxy".into(), ChainKind::Direct, &[]);
                let entries = [peer(), ours(), direct];
                self.take_turns(["200 B exchange, us"], &entries, |chain| {
                    Ok([measure::exchange_micros(chain, time)?])
                })
            }
            Part::Connections => {
                let entries = [peer(), ours()];
                self.take_turns(["connections/s"], &entries, |chain| {
                    Ok([measure::connections_per_second(chain, time)?])
                })
            }
            Part::Idle => self.idle(&daemons(""), time),
        }
    }

    /// Measures the entries in turn, so that a change in the machine's speed hits all alike.
    fn take_turns<const N: usize>(
        &self,
        measures: [&str; N],
        entries: &[Entry],
        measure: impl Fn(&Chain) -> Result<[f64; N]>,
    ) -> Result<Vec<Figure>> {
        let chains = entries.iter().map(|entry| Chain::start(&entry.1));
        let medians = self.medians(&chains.collect::<Result<Vec<_>>>()?, measure)?;
        let mut figures = Vec::new();
        for (index, name) in measures.into_iter().enumerate() {
            let (baseline, base) = (&entries[0].0, medians[0][index]);
            figures.push(Figure::new(name, baseline, base));
            for (Entry(contender, _, targets), values) in entries.iter().zip(&medians).skip(1) {
                let figure = Figure::new(name, contender, values[index]).beside(baseline, base);
                figures.push(figure.target(targets.get(index).copied()));
            }
        }
        Ok(figures)
    }

    fn medians<const N: usize>(
        &self,
        chains: &[Chain],
        measure: impl Fn(&Chain) -> Result<[f64; N]>,
    ) -> Result<Vec<[f64; N]>> {
        let mut samples = vec![Vec::new(); chains.len()];
        for _ in 0..self.rounds {
            for (chain, samples) in chains.iter().zip(&mut samples) {
                samples.push(measure(chain)?);
            }
        }
        let median = |rounds: &[[f64; N]], index| {
            measure::median(rounds.iter().map(|r: &[f64; N]| r[index]).collect())
        };
        Ok(samples
            .iter()
            .map(|rounds| std::array::from_fn(|index: usize| median(rounds, index)))
            .collect())
    }

    /// Figures are those of the costlier daemon.
    fn idle(&self, chain_kind: &ChainKind, time: Duration) -> Result<Vec<Figure>> {
        let chains = [Chain::start(chain_kind)?, Chain::start(chain_kind)?];
        let crowded = &chains[1];
        let empty = measure::resident_bytes(crowded)?;
        let mut figures =
            vec![Figure::new("idle daemon, MB", OURS, empty / 1e6).target(Some(AtMost(20.0)))];
        let (mut open, mut opening, mut memory) = (Vec::new(), Vec::new(), Vec::new());
        for count in [1_000, 10_000] {
            let (label, missing) = (format!("{count} open"), count - open.len());
            let cpu = crowded.cpu_time()?;
            open.extend(measure::open_many(crowded, missing)?);
            // A connection probes its paths a second after its last data. A long batch would
            // include most of that cost and a short one none, so both wait for it.
            sleep(Duration::from_secs(2));
            let micros = (crowded.cpu_time()? - cpu).as_secs_f64() * 1e6 / missing as f64;
            opening.push(Figure::new("opening one more, CPU us", &label, micros));
            let each = (measure::resident_bytes(crowded)? - empty) / 1e3 / count as f64;
            memory
                .push(Figure::new("idle connection, kB", &label, each).target(Some(AtMost(16.0))));
        }
        figures.extend(opening.into_iter().chain(memory));

        let label = format!("{} open", open.len());
        let percent = measure::idle_cpu_percent(crowded, 3 * time)?;
        figures.push(Figure::new("idle, % of a core", &label, percent).target(Some(AtMost(2.0))));
        let rates = self.medians(&chains, |chain| {
            Ok([measure::throughput(chain, false, 1, time)?.gbit])
        })?;
        let busy = Figure::new("download, Gbit/s", &label, rates[1][0]);
        figures.push(
            busy.beside("none open", rates[0][0])
                .target(Some(AtLeast(0.9))),
        );
        Ok(figures)
    }
}
