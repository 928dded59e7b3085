//! The figures of a household, worked out the same way for simulated and live runs.

use std::time::Duration;

use serde::Serialize;

use crate::{
    calls::{CallFigures, Echoes},
    scenario::{Household, Scenario},
    senders::{SenderFigures, Tally},
    stats::{mean, millis, quantile, rounded},
    table::Table,
};

/// What happened in the timed part of one run. Pairs are down, then up.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// For each client, the bytes that each of its endless transfers delivered.
    pub flow_bytes: Vec<[Vec<u64>; 2]>,
    /// The longest that one of the first client's transfers went without a byte.
    pub longest_stall: Duration,
    /// The bytes that each rival delivered.
    pub rival_bytes: Vec<u64>,
    /// The bytes that fetches delivered.
    pub fetched_bytes: u64,
    /// The chat's round trips before anything else started.
    pub idle_ms: Vec<f64>,
    /// The chat's round trips. One that is unanswered at the end counts with its age.
    pub chat_ms: Vec<f64>,
    /// The fetches' times. One that is unfinished at the end counts with its age.
    pub fetch_ms: Vec<f64>,
    /// The calls, then the videos.
    pub echoes: Vec<Echoes>,
    /// What the ends of the [QUIC and WebRTC flows](crate::senders::pairs) received.
    pub tallies: Vec<[Tally; 2]>,
    /// The frames that the clients and their server sent.
    pub frames: [u64; 2],
    /// Those of them that queues and policers dropped.
    pub refused: [u64; 2],
}

/// The results of a household, over one run or several.
#[derive(Clone, Debug, Serialize)]
pub struct Figures {
    /// The goodput of all clients' downloads, without the fetches.
    pub down_mbit: f64,
    /// The goodput of their uploads.
    pub up_mbit: f64,
    /// The downloads' share of the capacity, if there are any.
    pub down_share: Option<f64>,
    /// The same for the uploads.
    pub up_share: Option<f64>,
    /// All goodput, fetches and datagrams included, as a share of [`Scenario::allowed_mbit`].
    pub allowed_share: Option<f64>,
    /// The chat's median round trip on idle links.
    pub idle_ms: f64,
    /// Its median under the load.
    pub chat_p50_ms: f64,
    /// Its 95th percentile under the load.
    pub chat_p95_ms: f64,
    /// The median time of a fetch, if there are any.
    pub fetch_p50_ms: Option<f64>,
    /// The share of frames that queues and policers refused, in the direction where it is higher.
    pub dropped: f64,
    /// Jain's index over the first client's downloads or its uploads, whichever is lower.
    pub jain: f64,
    /// The longest that one of them went without a byte.
    pub longest_stall_ms: f64,
    /// The rivals' share of all goodput in the directions that they load.
    pub rival_share: Option<f64>,
    /// Each client's part of all clients' goodput.
    pub client_shares: Vec<f64>,
    /// The calls together, if there are any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calls: Option<CallFigures>,
    /// The same for the videos.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub videos: Option<CallFigures>,
    /// The QUIC transfers and WebRTC calls.
    #[serde(flatten)]
    pub senders: SenderFigures,
}

impl Record {
    fn bulk_bytes(&self, upload: bool) -> f64 {
        let clients = self.flow_bytes.iter();
        let flows = clients.flat_map(|client| &client[usize::from(upload)]);
        flows.sum::<u64>() as f64
    }

    fn client_share(&self, client: usize) -> f64 {
        let own: u64 = self.flow_bytes[client].iter().flatten().sum();
        own as f64 / (self.bulk_bytes(false) + self.bulk_bytes(true)).max(1.0)
    }

    fn rival_share(&self, scenario: &Scenario) -> f64 {
        let is_contested = |&upload: &bool| scenario.rivals.iter().any(|r| r.upload == upload);
        let contested = [false, true].into_iter().filter(is_contested);
        let ours: f64 = contested.map(|upload| self.bulk_bytes(upload)).sum();
        let theirs = self.rival_bytes.iter().sum::<u64>() as f64;
        theirs / (ours + theirs).max(1.0)
    }

    fn dropped(&self) -> f64 {
        let [down, up] =
            [0, 1].map(|way| self.refused[way] as f64 / self.frames[way].max(1) as f64);
        down.max(up)
    }
}

impl Figures {
    /// The headings of [`cells`](Self::cells).
    pub const HEADINGS: [&str; 25] = [
        "down Mbit/s",
        "up Mbit/s",
        "of allowed",
        "idle ms",
        "chat ms",
        "chat p95",
        "fetch ms",
        "dropped",
        "Jain",
        "stall ms",
        "rivals",
        "clients",
        "call lost",
        "p99 ms",
        "gap ms",
        "reordered",
        "video lost",
        "p99 ms",
        "gap ms",
        "reordered",
        "QUIC down",
        "QUIC up",
        "WebRTC down",
        "WebRTC up",
        "frozen s",
    ];

    /// Times are pooled over the runs, the stall is their longest, and the rest are means.
    pub fn new(scenario: &Scenario, household: &Household, runs: &[&Record]) -> Self {
        let mbit = |bytes: f64| bytes * 8e-6 / household.duration.as_secs_f64();
        let average = |of: &dyn Fn(&Record) -> f64| {
            rounded(mean(&runs.iter().map(|run| of(run)).collect::<Vec<_>>()))
        };
        let pooled = |of: fn(&Record) -> &[f64], fraction| {
            let samples: Vec<_> = runs.iter().flat_map(|run| of(run)).copied().collect();
            (!samples.is_empty()).then(|| rounded(quantile(&samples, fraction)))
        };
        let [has_down, has_up] = [false, true].map(|up| scenario.is_loaded(household, up));
        let [down_mbit, up_mbit] = [false, true].map(|up| average(&|run| mbit(run.bulk_bytes(up))));
        let share = |goodput: f64, upload| {
            let capacity: f64 = scenario.mean_capacities(household, upload).iter().sum();
            rounded(goodput / capacity.max(f64::MIN_POSITIVE))
        };
        let allowed_share = |run: &Record| {
            let rivals: Vec<_> = run.rival_bytes.iter().map(|&n| mbit(n as f64)).collect();
            let fetched = if has_down { run.fetched_bytes } else { 0 };
            let echoed = household.cadences().zip(&run.echoes);
            let echoed: usize = echoed
                .map(|(flow, echoes)| flow.size * echoes.returned())
                .sum();
            let received = |ends: &[Tally; 2]| {
                ends[0].bytes * u64::from(has_down) + ends[1].bytes * u64::from(has_up)
            };
            let light = fetched
                + echoed as u64 * (u64::from(has_down) + u64::from(has_up))
                + run.tallies.iter().map(received).sum::<u64>();
            let goodput = mbit(run.bulk_bytes(false) + run.bulk_bytes(true) + light as f64);
            goodput / (scenario.allowed_mbit(household, &rivals)).max(f64::MIN_POSITIVE)
        };
        let longest_stall = runs.iter().map(|run| run.longest_stall).max();
        Self {
            down_mbit,
            up_mbit,
            down_share: has_down.then(|| share(down_mbit, false)),
            up_share: has_up.then(|| share(up_mbit, true)),
            allowed_share: (has_down || has_up).then(|| average(&allowed_share)),
            idle_ms: pooled(|run| &run.idle_ms, 0.5).unwrap_or_default(),
            chat_p50_ms: pooled(|run| &run.chat_ms, 0.5).unwrap_or_default(),
            chat_p95_ms: pooled(|run| &run.chat_ms, 0.95).unwrap_or_default(),
            fetch_p50_ms: pooled(|run| &run.fetch_ms, 0.5),
            dropped: average(&Record::dropped),
            jain: average(&|run| jain(&run.flow_bytes[0][0]).min(jain(&run.flow_bytes[0][1]))),
            longest_stall_ms: rounded(millis(longest_stall.unwrap_or_default())),
            rival_share: (!scenario.rivals.is_empty())
                .then(|| average(&|run| run.rival_share(scenario))),
            calls: CallFigures::new(runs.iter().flat_map(|run| &run.echoes[..household.calls])),
            videos: CallFigures::new(runs.iter().flat_map(|run| &run.echoes[household.calls..])),
            senders: SenderFigures::new(
                household,
                &runs.iter().map(|run| &run.tallies[..]).collect::<Vec<_>>(),
            ),
            client_shares: (0..=scenario.clients.len())
                .map(|client| average(&|run| run.client_share(client)))
                .collect(),
        }
    }

    /// An empty table for [`cells`](Self::cells), after a column of names and before `more`.
    pub fn table(names: &str, more: &[&str]) -> Table {
        Table::new(1, &[&[names][..], &Self::HEADINGS, more].concat())
    }

    /// The figures as text.
    pub fn cells(&self) -> impl Iterator<Item = String> {
        let percent = |share: f64| format!("{:.0}%", share * 100.0);
        let goodput = |mbit: f64, share: Option<f64>| {
            share.map(|share| format!("{mbit:.1} ({})", percent(share)))
        };
        let whole = |value: f64| format!("{value:.0}");
        let clients: Vec<_> = self.client_shares.iter().copied().map(percent).collect();
        let cells = [
            goodput(self.down_mbit, self.down_share),
            goodput(self.up_mbit, self.up_share),
            self.allowed_share.map(percent),
            Some(whole(self.idle_ms)),
            Some(whole(self.chat_p50_ms)),
            Some(whole(self.chat_p95_ms)),
            self.fetch_p50_ms.map(whole),
            Some(format!("{:.1}%", self.dropped * 100.0)),
            Some(format!("{:.2}", self.jain)),
            Some(whole(self.longest_stall_ms)),
            self.rival_share.map(percent),
            (clients.len() > 1).then(|| clients.join("/")),
        ];
        let calls = [&self.calls, &self.videos].map(|kind| kind.as_ref().map(CallFigures::cells));
        let calls = calls.into_iter().flat_map(Option::unwrap_or_default);
        cells
            .into_iter()
            .map(Option::unwrap_or_default)
            .chain(calls)
            .chain(self.senders.cells())
    }
}

/// Jain's fairness index: 1 if all flows got the same, and 1/n if one of n got everything.
fn jain(bytes: &[u64]) -> f64 {
    let sum: f64 = bytes.iter().map(|&n| n as f64).sum();
    let squares: f64 = bytes.iter().map(|&n| (n as f64).powi(2)).sum();
    match squares > 0.0 {
        true => sum * sum / (bytes.len() as f64 * squares),
        false => 1.0,
    }
}
