//! The workloads of many flows: a household, and a burst of new connections.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

use anyhow::{Context, Result};
use mpstack_sim::{Network, Side, Socket};

use super::{
    Outcome, Setup,
    calls::Calls,
    fetch::STALL_LIMIT,
    flows::{Answer, Flows, Kind},
    surroundings::Surroundings,
};
use crate::{
    calls::Echoes,
    household::Record,
    scenario::{Burst, Household},
    senders,
    stats::{differences, millis},
};

/// Something that the household does at a set time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    Chat(Socket),
    Fetch,
}

/// The chats and fetches of a household.
struct Exchanges<'a> {
    household: &'a Household,
    agenda: BinaryHeap<Reverse<(Duration, Due)>>,
    open_fetches: usize,
    chat_ms: Vec<f64>,
    fetch_ms: Vec<f64>,
}

pub(super) fn run(setup: &Setup, net: &mut Network, household: &Household) -> Result<Outcome> {
    let mut flows = Flows::connect(net, setup)?;
    let chats = (0..household.chats).map(|_| flows.open(net, Kind::Chat));
    let chats = chats.collect::<Result<Vec<_>>>()?;
    let idle_ms = idle_round_trips(net, &mut flows, chats[0])?;

    rewind_traces(setup, net);
    let surroundings = start(setup, net, &mut flows)?;
    flows.start_load(net, 0, household.load)?;
    let seed = setup.scenario.seed + u64::from(setup.run);
    flows.calls = Calls::start(net, household, seed, setup.only_path.is_none())?;
    let mut exchanges = Exchanges::new(household, net.now(), &chats);
    exchanges.run_for(net, &mut flows, household.settle)?;

    flows.start_timing();
    let tallies = flows.calls.tallies(net.now());
    (exchanges.chat_ms, exchanges.fetch_ms) = (Vec::new(), Vec::new());
    let (before, rivals_before) = (Counts::read(setup, net), surroundings.rival_bytes(net));
    exchanges.run_for(net, &mut flows, household.duration)?;
    let counts = Counts::read(setup, net).since(&before);

    let mut record = Record {
        flow_bytes: vec![Default::default(); setup.scenario.clients.len() + 1],
        rival_bytes: differences(&surroundings.rival_bytes(net), &rivals_before),
        fetched_bytes: flows.fetched_bytes,
        tallies: senders::between(&tallies, &flows.calls.tallies(net.now())),
        idle_ms,
        chat_ms: std::mem::take(&mut exchanges.chat_ms),
        fetch_ms: std::mem::take(&mut exchanges.fetch_ms),
        frames: counts.frames,
        refused: counts.refused,
        ..Record::default()
    };
    add_open_flows(&mut record, &flows, net.now());
    if household.cadences().next().is_some() {
        exchanges.run_for(net, &mut flows, Echoes::GRACE)?;
        record.echoes = flows.calls.echoes();
    }
    let bulk_bytes: u64 = record.flow_bytes.iter().flatten().flatten().sum();
    let bytes = bulk_bytes + record.fetched_bytes;
    Ok(Outcome {
        times_ms: record.fetch_ms.clone(),
        longest_gap_ms: Some(millis(record.longest_stall)),
        link_log: surroundings.link_log(),
        household: Some(record),
        ..counts.outcome(bytes, household.duration)
    })
}

pub(super) fn burst(setup: &Setup, net: &mut Network, burst: &Burst) -> Result<Outcome> {
    let mut flows = Flows::connect(net, setup)?;
    let surroundings = start(setup, net, &mut flows)?;
    let (mut rounds, mut object_ms) = (Vec::new(), Vec::new());
    let mut before = Counts::read(setup, net);
    for round in 0..burst.warm + burst.count {
        if round > 0 {
            flows.next_answer(net, net.now() + burst.gap)?;
        }
        if round == burst.warm {
            (rounds, object_ms) = (Vec::new(), Vec::new());
            before = Counts::read(setup, net);
        }
        let start = net.now();
        for _ in 0..burst.connections {
            flows.fetch(net, burst.size)?;
        }
        for _ in 0..burst.connections {
            await_answer(net, &mut flows)?;
            object_ms.push(millis(net.now() - start));
        }
        rounds.push(net.now() - start);
    }
    let bytes = burst.size * object_ms.len() as u64;
    Ok(Outcome {
        times_ms: rounds.iter().copied().map(millis).collect(),
        object_ms,
        link_log: surroundings.link_log(),
        ..(Counts::read(setup, net).since(&before)).outcome(bytes, rounds.iter().sum())
    })
}

/// Starts a first run's traces anew, as live runs do, so that contenders meet the same stretch
/// however long they took to connect.
fn rewind_traces(setup: &Setup, net: &mut Network) {
    for (path, spec) in setup.scenario.paths.iter().enumerate() {
        for (side, upload) in Side::BOTH.into_iter().zip([false, true]) {
            if let Some(period) = spec.trace_period(upload).filter(|_| setup.run == 0) {
                let offset =
                    period - Duration::from_nanos_u128(net.now().as_nanos() % period.as_nanos());
                net.change_link_to(path, side, |_| {
                    if upload {
                        spec.uplink(offset)
                    } else {
                        spec.downlink(offset)
                    }
                });
            }
        }
    }
}

/// Starts the scenario's events and rivals, and the transfers of every client but the first.
fn start(setup: &Setup, net: &mut Network, flows: &mut Flows) -> Result<Surroundings> {
    let surroundings = Surroundings::start(setup, net)?;
    for (client, &load) in (1..).zip(&setup.scenario.clients) {
        flows.start_load(net, client, load)?;
    }
    Ok(surroundings)
}

fn await_answer(net: &mut Network, flows: &mut Flows) -> Result<Answer> {
    let answer = flows.next_answer(net, net.now() + STALL_LIMIT)?;
    answer.with_context(|| format!("no answer came for {STALL_LIMIT:?} {}", net.describe()))
}

fn idle_round_trips(net: &mut Network, flows: &mut Flows, chat: Socket) -> Result<Vec<f64>> {
    let exchange = |_| {
        flows.ask(net, chat, Household::CHAT_BYTES, Household::CHAT_BYTES);
        let asked_at = await_answer(net, flows)?.asked_at;
        let took = net.now() - asked_at;
        flows.next_answer(net, asked_at + Household::CHAT_INTERVAL)?;
        Ok(millis(took))
    };
    (0..Household::IDLE_EXCHANGES).map(exchange).collect()
}

fn add_open_flows(record: &mut Record, flows: &Flows, now: Duration) {
    for flow in flows.iter() {
        let age = millis(now - flow.asked_at);
        match flow.kind {
            Kind::Bulk { client, upload } => {
                record.flow_bytes[usize::from(client)][usize::from(upload)].push(flow.bytes);
                if client == 0 {
                    record.longest_stall = record.longest_stall.max(flow.longest_stall(now));
                }
            }
            Kind::Chat if flow.is_waiting() => record.chat_ms.push(age),
            Kind::Chat => {}
            Kind::Fetch => record.fetch_ms.push(age),
        }
    }
}

impl<'a> Exchanges<'a> {
    fn new(household: &'a Household, now: Duration, chats: &[Socket]) -> Self {
        let spacing = Household::CHAT_INTERVAL / chats.len() as u32;
        let chats = (0..).zip(chats);
        let chats = chats.map(|(index, &chat)| (now + spacing * index, Due::Chat(chat)));
        let fetch = (household.fetches > 0).then_some((now, Due::Fetch));
        Self {
            household,
            agenda: chats.chain(fetch).map(Reverse).collect(),
            open_fetches: 0,
            chat_ms: Vec::new(),
            fetch_ms: Vec::new(),
        }
    }

    fn run_for(&mut self, net: &mut Network, flows: &mut Flows, time: Duration) -> Result<()> {
        let end = net.now() + time;
        while net.now() < end {
            let next = self.agenda.peek().map_or(end, |due| due.0.0.min(end));
            if let Some(answer) = flows.next_answer(net, next)? {
                self.on_answer(net.now(), &answer);
            } else if next < end
                && let Some(Reverse((_, due))) = self.agenda.pop()
            {
                self.act(net, flows, due)?;
            }
        }
        Ok(())
    }

    fn act(&mut self, net: &mut Network, flows: &mut Flows, due: Due) -> Result<()> {
        let Due::Chat(chat) = due else {
            let room = Household::MAX_OPEN_FETCHES - self.open_fetches;
            for _ in 0..self.household.fetches.min(room) {
                flows.fetch(net, self.household.fetch_size)?;
                self.open_fetches += 1;
            }
            let next = net.now() + self.household.fetch_interval;
            self.agenda.push(Reverse((next, due)));
            return Ok(());
        };
        flows.ask(net, chat, Household::CHAT_BYTES, Household::CHAT_BYTES);
        Ok(())
    }

    fn on_answer(&mut self, now: Duration, answer: &Answer) {
        let took = millis(now - answer.asked_at);
        if answer.kind == Kind::Fetch {
            self.open_fetches -= 1;
            return self.fetch_ms.push(took);
        }
        self.chat_ms.push(took);
        let next = answer.asked_at + Household::CHAT_INTERVAL;
        self.agenda.push(Reverse((next, Due::Chat(answer.socket))));
    }
}

/// The network's counters for all clients, without the rivals. Pairs are down, then up.
#[derive(Default)]
struct Counts {
    frames: [u64; 2],
    refused: [u64; 2],
    path_bytes: Vec<u64>,
    /// At the server and the first client.
    duplicate_bytes: u64,
}

impl Counts {
    fn read(setup: &Setup, net: &mut Network) -> Self {
        let mut counts = Self {
            path_bytes: vec![0; net.path_count()],
            ..Self::default()
        };
        for (way, side) in Side::BOTH.into_iter().enumerate() {
            counts.duplicate_bytes += net.endpoint(side).counters().duplicate_bytes;
            for path in 0..net.path_count() {
                for client in 0..=setup.scenario.clients.len() as u8 {
                    let traffic = net.traffic_of(client, path, side);
                    counts.frames[way] += traffic.packets_sent;
                    counts.refused[way] += traffic.packets_refused;
                    counts.path_bytes[path] += traffic.payload_delivered;
                }
            }
        }
        counts
    }

    fn since(&self, before: &Self) -> Self {
        Self {
            frames: [0, 1].map(|way| self.frames[way] - before.frames[way]),
            refused: [0, 1].map(|way| self.refused[way] - before.refused[way]),
            path_bytes: differences(&self.path_bytes, &before.path_bytes),
            duplicate_bytes: self.duplicate_bytes - before.duplicate_bytes,
        }
    }

    fn outcome(self, bytes: u64, busy: Duration) -> Outcome {
        Outcome {
            bytes,
            goodput_mbit: bytes as f64 * 8e-6 / busy.as_secs_f64(),
            path_bytes: self.path_bytes,
            duplicate_bytes: self.duplicate_bytes,
            ..Outcome::default()
        }
    }
}
