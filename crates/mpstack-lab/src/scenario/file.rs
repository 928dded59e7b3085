//! The scenario file's keys and their limits.

use std::{ops::RangeInclusive, time::Duration};

use anyhow::Result;
use mpstack_sim::Trace;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde::Deserialize;
use toml::Spanned;

use super::{
    Action, Bottleneck, Event, PathSpec, Policer, Scenario, Tcp, Workload,
    caps::MAX_SECONDS,
    neighbours::{self, ClientTable, RivalTable},
    origin::OriginTable,
    radio::{self, Radio},
    source::{Field, Number, Source},
    workload_file::WorkloadTable,
};

const MAX_PATHS: usize = 8;
const RATE_MBIT: RangeInclusive<f64> = 0.01..=100_000.0;
const BUFFER_BYTES: RangeInclusive<u64> = 4096..=512 << 20;
/// A bucket that holds less than one frame would pass none.
const BUCKET_BYTES: RangeInclusive<u64> = 1514..=1_000_000_000;
/// A generated trace of this rate takes 40 MB.
const MAX_RADIO_MBIT: f64 = 1000.0;
/// Every whole number up to here survives being read as a float.
const MAX_SEED: u64 = (1 << 53) - 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScenarioTable {
    seed: Number,
    runs: Number,
    cc: Field<String>,
    send_buffer: Number,
    receive_buffer: Number,
    #[serde(default)]
    path: Vec<Spanned<PathTable>>,
    #[serde(default)]
    event: Vec<Spanned<EventTable>>,
    #[serde(default)]
    rival: Vec<Spanned<RivalTable>>,
    #[serde(default)]
    client: Vec<Spanned<ClientTable>>,
    bottleneck: Option<BottleneckTable>,
    workload: Field<WorkloadTable>,
    #[serde(default)]
    tcp: Tcp,
    origin: Field<OriginTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PathTable {
    name: Option<String>,
    rate_mbit: Number,
    up_mbit: Number,
    rtt_ms: Spanned<f64>,
    queue_ms: Number,
    queue_packets: Number,
    #[serde(default)]
    codel: bool,
    loss: Number,
    loss_burst_ms: Number,
    policer_mbit: Number,
    policer_up_mbit: Number,
    policer_bytes: Number,
    grant_ms: Number,
    jitter_ms: Number,
    trace: Field<String>,
    trace_up: Field<String>,
    delay_trace: Field<String>,
    delay_trace_up: Field<String>,
    radio: Field<String>,
    wander_ms: Number,
    #[serde(default)]
    backup: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BottleneckTable {
    rate_mbit: Spanned<f64>,
    up_mbit: Number,
    queue_ms: Number,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EventTable {
    at_s: Spanned<f64>,
    path: Spanned<String>,
    action: Spanned<String>,
    rate_mbit: Number,
    up_mbit: Number,
    keep_queue: Option<bool>,
    loss: Number,
}

pub(super) fn parse(source: &Source<'_>) -> Result<Scenario> {
    let table: ScenarioTable =
        toml::from_str(source.text).map_err(|error| syntax_error(source, &error))?;
    let seed = source
        .whole("seed", &table.seed, 0..=MAX_SEED)?
        .unwrap_or(1);
    let paths = paths(source, &table.path, seed)?;
    let events = table.event.iter().map(|e| event(source, e, &paths));
    let mut events = events.collect::<Result<Vec<_>>>()?;
    events.sort_by_key(|event| event.at);

    let buffer = |key, field| {
        Ok::<_, anyhow::Error>(source.whole(key, field, BUFFER_BYTES)?.map(|n| n as usize))
    };
    let cc = table.cc.map(|word| {
        let parsed = word.get_ref().trim().parse();
        parsed.map_err(|error| source.error(word.span(), error))
    });
    let workload_span = table.workload.as_ref().map(Spanned::span);
    let workload = table
        .workload
        .map(|table| WorkloadTable::check(source, &table));
    let name = source.file.file_stem().unwrap_or_default();
    let mut scenario = Scenario {
        name: name.to_string_lossy().into_owned(),
        seed,
        bottleneck: (table.bottleneck.as_ref())
            .map(|table| bottleneck(source, table))
            .transpose()?,
        runs: source
            .whole("runs", &table.runs, 1..=1000)?
            .map(|n| n as u32),
        cc: cc.transpose()?,
        rivals: neighbours::rivals(source, &table.rival, &paths)?,
        clients: neighbours::clients(source, &table.client)?,
        paths,
        events,
        workload: workload.transpose()?,
        send_buffer: buffer("send_buffer", &table.send_buffer)?,
        receive_buffer: buffer("receive_buffer", &table.receive_buffer)?,
        tcp: table.tcp,
        origin: None,
    };
    if scenario.tcp.linux_buffers
        && (scenario.workload.as_ref()).is_some_and(Workload::has_many_flows)
    {
        let cause = "linux_buffers does not apply to the tunnel's workloads, household and burst";
        return Err(source.error(workload_span.unwrap_or_default(), cause));
    }
    if let Some(origin) = &table.origin {
        scenario.origin = Some(OriginTable::check(source, origin, &scenario)?);
    }
    let too_large = |error| source.error(workload_span.unwrap_or_default(), error);
    scenario.check_size().map_err(too_large)?;
    Ok(scenario)
}

/// Puts the TOML library's message in the words of the file format.
fn syntax_error(source: &Source<'_>, error: &toml::de::Error) -> anyhow::Error {
    let cause = (error.message().trim_end())
        .replace("unknown field", "unknown key")
        .replace("missing field", "missing key")
        .replace("expected f64", "expected a number")
        .replace(
            "map, expected a sequence",
            "a single table; write [[path]], [[event]], [[rival]] and [[client]] with double brackets",
        );
    let span = error.span().unwrap_or_default();
    // Text pasted from a web page or word processor may hold spaces and quotes that TOML rejects.
    let lookalike = source
        .line(span.start)
        .chars()
        .find(|c| "\u{a0}“”‘’".contains(*c));
    match lookalike {
        Some(c) => source.error(span, format!("{cause}; retype the {c:?} on this line")),
        None => source.error(span, cause),
    }
}

fn paths(source: &Source<'_>, tables: &[Spanned<PathTable>], seed: u64) -> Result<Vec<PathSpec>> {
    if let Some(extra) = tables.get(MAX_PATHS) {
        let cause = format!("a scenario has at most {MAX_PATHS} paths");
        return Err(source.error(extra.span(), cause));
    }
    let mut paths: Vec<PathSpec> = Vec::new();
    for table in tables {
        let mut path = path(source, table, paths.len())?;
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        rng.set_stream(paths.len() as u64 + 1);
        generate_traces(source, table.get_ref(), &mut rng, &mut path)?;
        if paths.iter().any(|other| other.name == path.name) {
            let cause = format!("two paths are named {:?}", path.name);
            return Err(source.error(table.span(), cause));
        }
        paths.push(path);
    }
    match tables.first() {
        None => Err(source.error(0..0, "the scenario has no [[path]]")),
        Some(first) if first.get_ref().backup => {
            let cause = "the first path opens the connection, so it cannot be a backup";
            Err(source.error(first.span(), cause))
        }
        Some(_) => Ok(paths),
    }
}

fn path(source: &Source<'_>, spanned: &Spanned<PathTable>, index: usize) -> Result<PathSpec> {
    let table = spanned.get_ref();
    let rate = source.number("rate_mbit", &table.rate_mbit, RATE_MBIT)?;
    let rtt_ms = source.in_range("rtt_ms", &table.rtt_ms, 0.0..=10_000.0)?;
    let queue_ms = source.number("queue_ms", &table.queue_ms, 0.0..=60_000.0)?;
    let jitter_ms = source.number("jitter_ms", &table.jitter_ms, 0.0..=10_000.0)?;
    let loss = loss(source, &table.loss)?;
    let burst_ms = source.number("loss_burst_ms", &table.loss_burst_ms, 0.0..=60_000.0)?;
    let grant_ms = source.number("grant_ms", &table.grant_ms, 0.0..=1000.0)?;
    if let (Some(up), Some(_)) = (&table.up_mbit, &table.trace_up) {
        return Err(source.error(up.span(), "a path takes up_mbit or trace_up, not both"));
    }
    if let (Some(packets), Some(_)) = (&table.queue_packets, &table.queue_ms) {
        return Err(source.error(
            packets.span(),
            "a path takes queue_ms or queue_packets, not both",
        ));
    }
    let queue_packets = source.whole("queue_packets", &table.queue_packets, 1..=1_000_000)?;
    let trace: Option<Trace> = source.trace(&table.trace)?;
    let rate_mbit = rate
        .or(trace.as_ref().map(|trace| trace.mean_mbit()))
        .ok_or_else(|| source.error(spanned.span(), "a path needs rate_mbit or trace"))?;

    let name = table.name.clone().filter(|name| !name.trim().is_empty());
    let name = name.unwrap_or_else(|| format!("path{}", index + 1));
    let defaults = PathSpec::new(name, rate_mbit, rtt_ms);
    Ok(PathSpec {
        queue_ms: queue_ms.unwrap_or(defaults.queue_ms),
        loss: loss.unwrap_or(defaults.loss),
        up_mbit: source.number("up_mbit", &table.up_mbit, RATE_MBIT)?,
        loss_burst_ms: burst_ms.unwrap_or(defaults.loss_burst_ms),
        policer: policer(source, spanned)?,
        grant_ms: grant_ms.unwrap_or(defaults.grant_ms),
        jitter_ms: jitter_ms.unwrap_or(defaults.jitter_ms),
        trace,
        trace_up: source.trace(&table.trace_up)?,
        queue_packets: queue_packets.map(|packets| packets as usize),
        codel: table.codel,
        delays: [
            source.trace(&table.delay_trace)?,
            source.trace(&table.delay_trace_up)?,
        ],
        backup: table.backup,
        ..defaults
    })
}

/// Gives a path the traces that `radio` and `wander_ms` stand for.
fn generate_traces(
    source: &Source<'_>,
    table: &PathTable,
    rng: &mut ChaCha8Rng,
    path: &mut PathSpec,
) -> Result<()> {
    if let Some(word) = &table.radio {
        let radio = Radio::named(source.choice("radio", word, &Radio::NAMES)?);
        let rates = [path.rate_mbit, path.up_mbit.unwrap_or(path.rate_mbit)];
        if path
            .trace_period(false)
            .or(path.trace_period(true))
            .is_some()
        {
            return Err(source.error(word.span(), "a path takes radio or traces, not both"));
        }
        if rates.iter().any(|&mbit| mbit > MAX_RADIO_MBIT) {
            let cause = format!("a radio carries at most {MAX_RADIO_MBIT} Mbit/s");
            return Err(source.error(word.span(), cause));
        }
        [path.trace, path.trace_up] = rates.map(|mbit| radio.capacity(rng, mbit));
        path.delays = [radio.delays(rng), radio.delays(rng)];
    }
    if let Some(most) = &table.wander_ms {
        let millis = source.in_range("wander_ms", most, 0.0..=10_000.0)?;
        if path.delays[0].is_some() {
            let cause = "wander_ms does not go with a delay_trace, or a radio that has one";
            return Err(source.error(most.span(), cause));
        }
        path.delays[0] = radio::wander(rng, super::from_millis(millis));
    }
    Ok(())
}

fn bottleneck(source: &Source<'_>, table: &BottleneckTable) -> Result<Bottleneck> {
    let down_mbit = source.in_range("rate_mbit", &table.rate_mbit, RATE_MBIT)?;
    Ok(Bottleneck {
        down_mbit,
        up_mbit: source
            .number("up_mbit", &table.up_mbit, RATE_MBIT)?
            .unwrap_or(down_mbit),
        queue_ms: source
            .number("queue_ms", &table.queue_ms, 0.0..=60_000.0)?
            .unwrap_or(50.0),
    })
}

fn loss(source: &Source<'_>, field: &Number) -> Result<Option<f64>> {
    (source.number("loss", field, 0.0..=1.0))
        .map_err(|error| anyhow::anyhow!("{error} (it is a probability: write 0.05 for 5%)"))
}

fn policer(source: &Source<'_>, spanned: &Spanned<PathTable>) -> Result<Option<Policer>> {
    let table = spanned.get_ref();
    let down = source.number("policer_mbit", &table.policer_mbit, RATE_MBIT)?;
    let up = source.number("policer_up_mbit", &table.policer_up_mbit, RATE_MBIT)?;
    let bytes = source.whole("policer_bytes", &table.policer_bytes, BUCKET_BYTES)?;
    match (down, up, bytes) {
        (None, None, None) => Ok(None),
        (Some(down_mbit), _, Some(bytes)) => Ok(Some(Policer {
            down_mbit,
            up_mbit: up.unwrap_or(down_mbit),
            bytes: bytes as usize,
        })),
        _ => {
            let cause = "a policer needs both policer_mbit and policer_bytes";
            Err(source.error(spanned.span(), cause))
        }
    }
}

fn event(source: &Source<'_>, spanned: &Spanned<EventTable>, paths: &[PathSpec]) -> Result<Event> {
    let table = spanned.get_ref();
    let at = Duration::from_secs_f64(source.in_range("at_s", &table.at_s, 0.0..=MAX_SECONDS)?);
    let path = source.path_named(&table.path, paths)?;
    let down_mbit = source.number("rate_mbit", &table.rate_mbit, RATE_MBIT)?;
    let up_mbit = source.number("up_mbit", &table.up_mbit, RATE_MBIT)?;
    let loss = loss(source, &table.loss)?;
    let word = source.choice("action", &table.action, &["cut", "mend", "rate", "loss"])?;
    let fail = |cause| Err(source.error(table.action.span(), cause));
    let has_rate = down_mbit.or(up_mbit).is_some();
    if has_rate != (word == "rate") || (table.keep_queue.is_some() && !has_rate) {
        return fail(
            "action = \"rate\" needs rate_mbit or up_mbit, and no other action takes them or keep_queue",
        );
    }
    let action = match (word, loss) {
        ("cut", None) => Action::Cut,
        ("mend", None) => Action::Mend,
        ("rate", None) => Action::Rates {
            down_mbit,
            // As in the path's own table, rate_mbit is for both ways unless there is an up_mbit.
            up_mbit: up_mbit.or(down_mbit.filter(|_| paths[path].up_mbit.is_none())),
            keep_queue: table.keep_queue.unwrap_or(false),
        },
        ("loss", Some(share)) => Action::Loss(share),
        _ => return fail("action = \"loss\" needs loss, and no other action takes it"),
    };
    let action = match action {
        Action::Rates {
            down_mbit: Some(mbit),
            up_mbit,
            keep_queue: false,
        } if up_mbit == Some(mbit) => Action::Rate(mbit),
        other => other,
    };
    Ok(Event { at, path, action })
}
