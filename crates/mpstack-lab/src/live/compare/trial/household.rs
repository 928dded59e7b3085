//! Many flows at once: a household, and bursts of new connections.

use std::sync::Barrier;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::exchanges::{Exchanges, fetch_one};
use super::{Measurement, Session};
use crate::household::{Figures, Record};
use crate::live::http::{HttpClient, Transfer};
use crate::live::testbed::Direction;
use crate::live::udp::{Call, Echo, Peers};
use crate::scenario::{Burst, Household, Load};
use crate::senders;
use crate::stats::{differences, millis};

/// Each client's downloads, then its uploads.
struct Transfers(Vec<[Vec<Transfer>; 2]>);

/// The counters at one moment.
struct Counts {
    flow_bytes: Vec<[Vec<u64>; 2]>,
    rival_bytes: Vec<u64>,
    frames: [u64; 2],
    refused: [u64; 2],
}

pub fn run(session: &Session<'_>, household: &Household) -> Result<Measurement> {
    let entrance = session.entrance(0);
    let chats = (0..household.chats).map(|_| session.connect());
    let mut chats = chats.collect::<Result<Vec<_>>>()?;
    let idle_ms = idle_round_trips(&mut chats[0])?;
    let server = session.datagram_server()?;
    let (echo_address, _echo) = (server.local_addr()?, Echo::start(server)?);
    let call = |cadence| {
        let socket = session.datagram_socket()?;
        socket.connect(echo_address)?;
        let timed = household.settle..household.settle + household.duration;
        Ok(Call::start(socket, cadence, timed)?)
    };
    let pairs = senders::pairs(household, session.scenario.seed)?;
    let start = |ends| Peers::start(ends, session.datagram_socket()?, session.datagram_server()?);
    session.play(|| {
        let transfers = Transfers::start(session, household.load)?;
        let peers = pairs.into_iter().map(start).collect::<Result<Vec<_>>>()?;
        let tallies = || peers.iter().map(Peers::tallies).collect::<Vec<_>>();
        let calls = household.cadences().map(call).collect::<Result<Vec<_>>>()?;
        let (chat, fetches) = (Exchanges::default(), Exchanges::default());
        chats.into_iter().for_each(|client| chat.chat(client));
        fetches.fetch(entrance, household);
        sleep(household.settle);

        chat.start_timing();
        fetches.start_timing();
        transfers.take_longest_stall();
        let before = Counts::read(session, &transfers)?;
        let tallies_before = tallies();
        sleep(household.duration);
        let after = Counts::read(session, &transfers)?;
        let record = Record {
            tallies: senders::between(&tallies_before, &tallies()),
            longest_stall: transfers.take_longest_stall(),
            fetched_bytes: fetches.ended() as u64 * household.fetch_size,
            idle_ms,
            chat_ms: chat.finish()?,
            fetch_ms: fetches.finish()?,
            echoes: (calls.into_iter().map(Call::finish)).collect::<Result<_, _>>()?,
            ..after.since(&before)
        };
        transfers.stop()?;
        peers.into_iter().try_for_each(Peers::stop)?;
        Ok(Measurement {
            household: Some(Figures::new(session.scenario, household, &[&record])),
            ..Measurement::default()
        })
    })
}

/// Times each round from its start to the last byte on any of its connections.
pub fn run_burst(session: &Session<'_>, burst: &Burst) -> Result<Measurement> {
    let _first = session.connect()?;
    let entrance = session.entrance(0);
    let round = || {
        sleep(burst.gap);
        let start = Barrier::new(burst.connections);
        let spans = thread::scope(|scope| {
            let fetch = || {
                start.wait();
                let began = Instant::now();
                fetch_one(entrance, burst.size).map(|()| (began, Instant::now()))
            };
            let threads: Vec<_> = (0..burst.connections).map(|_| scope.spawn(fetch)).collect();
            let joined = threads.into_iter().map(|thread| thread.join());
            joined
                .map(|span| span.map_err(|_| anyhow!("a fetch panicked"))?)
                .collect::<Result<Vec<_>>>()
        })?;
        let whole = spans
            .into_iter()
            .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        Ok(whole.map_or(0.0, |(began, ended)| millis(ended - began)))
    };
    session.play(|| {
        let others = Transfers::start(session, Load::default())?;
        let rounds = (0..burst.warm + burst.count).map(|_| round());
        let mut times = rounds.collect::<Result<Vec<_>>>()?;
        others.stop()?;
        Ok(Measurement::of_times(times.split_off(burst.warm as usize)))
    })
}

fn idle_round_trips(chat: &mut HttpClient) -> Result<Vec<f64>> {
    let exchange = |_| {
        let began = Instant::now();
        chat.get(Household::CHAT_BYTES)?;
        let took = began.elapsed();
        sleep(Household::CHAT_INTERVAL.saturating_sub(took));
        Ok(millis(took))
    };
    (0..Household::IDLE_EXCHANGES).map(exchange).collect()
}

impl Transfers {
    /// Starts the first client's `load`, and those of the scenario's further clients.
    fn start(session: &Session<'_>, load: Load) -> Result<Self> {
        let loads = [&load].into_iter().chain(&session.scenario.clients);
        let clients = loads.enumerate().map(|(client, load)| {
            let start = |upload: bool| {
                let http = HttpClient::new(session.entrance(client).connect()?);
                anyhow::Ok(match upload {
                    true => Transfer::upload_to(http, &session.web)?,
                    false => Transfer::download(http)?,
                })
            };
            let all = |upload| {
                (0..load.flows(upload))
                    .map(|_| start(upload))
                    .collect::<Result<_>>()
            };
            Ok([all(false)?, all(true)?])
        });
        clients.collect::<Result<_>>().map(Self)
    }

    /// The first client's longest stall since the last call, one that still lasts included.
    fn take_longest_stall(&self) -> Duration {
        let stall = |transfer: &Transfer| transfer.take_longest_gap().max(transfer.quiet_for());
        let stalls = self.0[0].iter().flatten().map(stall);
        stalls.max().unwrap_or_default()
    }

    fn stop(self) -> Result<()> {
        let mut all = self.0.into_iter().flatten().flatten();
        Ok(all.try_for_each(Transfer::stop)?)
    }
}

impl Counts {
    fn read(session: &Session<'_>, transfers: &Transfers) -> Result<Self> {
        let received = |flows: &Vec<Transfer>| flows.iter().map(Transfer::received).collect();
        let mut counts = Self {
            flow_bytes: (transfers.0.iter().map(|ways| ways.each_ref().map(received))).collect(),
            rival_bytes: session.rival_bytes(),
            frames: [0; 2],
            refused: [0; 2],
        };
        for (way, direction) in [Direction::Down, Direction::Up].into_iter().enumerate() {
            for path in 0..session.bed.paths() {
                for client in 0..transfers.0.len() {
                    let frames = session.bed.frames(client, path, direction)?;
                    counts.frames[way] += frames.offered;
                    counts.refused[way] += frames.refused;
                }
            }
        }
        Ok(counts)
    }

    fn since(&self, before: &Self) -> Record {
        let clients = self.flow_bytes.iter().zip(&before.flow_bytes);
        Record {
            flow_bytes: (clients.map(|(a, b)| [0, 1].map(|way| differences(&a[way], &b[way]))))
                .collect(),
            rival_bytes: differences(&self.rival_bytes, &before.rival_bytes),
            frames: [0, 1].map(|way| self.frames[way] - before.frames[way]),
            refused: [0, 1].map(|way| self.refused[way] - before.refused[way]),
            ..Record::default()
        }
    }
}
