//! A household's UDP: steady flows that the server sends back, and QUIC and WebRTC.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use mpstack_sim::{Network, Side};

use crate::{
    calls::{self, Echoes},
    scenario::{Cadence, Household},
    senders::{self, Peer, Tally},
};

/// What the daemon puts before each datagram to an IPv4 address: its kind, its device and the far end.
const TUNNEL_HEADER: [u8; 10] = [0; _];
/// No program's timer is finer, and one that asks for no time at all must not stop the clock.
const TIMER_GRAIN: Duration = Duration::from_micros(100);

/// One end of a flow, and when it is to be polled.
type End = (Box<dyn Peer>, Option<Duration>);

struct Echoed {
    cadence: Cadence,
    began_at: Duration,
    sent: u32,
    echoes: Echoes,
}

/// The datagram flows. A flow's ID is its index, with the echoed ones first.
#[derive(Default)]
pub(super) struct Calls {
    echoed: Vec<Echoed>,
    pairs: Vec<[End; 2]>,
    began_at: Duration,
    header: &'static [u8],
    /// When the network next wakes for them.
    alarm: Duration,
}

impl Calls {
    /// Starts them, with the echoed ones spread over their intervals.
    pub fn start(
        net: &Network,
        household: &Household,
        seed: u64,
        is_tunnelled: bool,
    ) -> Result<Self> {
        let (now, count) = (net.now(), household.cadences().count() as u32);
        let timed_from = now + household.settle;
        let echoed = (0..)
            .zip(household.cadences())
            .map(|(flow, cadence)| Echoed {
                cadence,
                began_at: now + cadence.interval * flow / count,
                sent: 0,
                echoes: Echoes::new(timed_from..timed_from + household.duration),
            });
        let pairs = senders::pairs(household, seed)?.into_iter();
        Ok(Self {
            echoed: echoed.collect(),
            pairs: (pairs.map(|ends| ends.map(|peer| (peer, Some(now))))).collect(),
            began_at: now,
            header: if is_tunnelled { &TUNNEL_HEADER } else { &[] },
            alarm: now,
        })
    }

    /// Hands over what has arrived, and sends what is due.
    pub fn serve(&mut self, net: &mut Network) -> Result<()> {
        let now = net.now();
        for side in Side::BOTH {
            while let Some((flow, datagram)) = net.recv_datagram(side) {
                let payload = &datagram[self.header.len()..];
                match (self.echoed.get_mut(flow as usize), side) {
                    (Some(_), Side::Server) => net.send_datagram(side, flow, datagram),
                    (
                        Some(Echoed {
                            cadence, echoes, ..
                        }),
                        Side::Client,
                    ) => {
                        echoes.on_echo(now, calls::number_of(payload, cadence.size));
                    }
                    (None, _) => {
                        let (peer, _) =
                            &mut self.pairs[flow as usize - self.echoed.len()][side as usize];
                        peer.receive(now - self.began_at, payload)?;
                        self.poll(net, flow, side)?;
                    }
                }
            }
        }
        if self.alarm <= now {
            self.alarm = Duration::MAX;
            self.send_echoed(net);
            for index in 0..self.pairs.len() {
                for side in Side::BOTH {
                    match self.pairs[index][side as usize].1 {
                        Some(due) if due <= now => {
                            self.poll(net, (self.echoed.len() + index) as u32, side)?
                        }
                        Some(due) => wake_by(net, &mut self.alarm, due),
                        None => {}
                    }
                }
            }
        }
        Ok(())
    }

    fn send_echoed(&mut self, net: &mut Network) {
        for (id, flow) in (0..).zip(&mut self.echoed) {
            while flow.began_at + flow.cadence.due(flow.sent) <= net.now() {
                let datagram = calls::datagram(flow.echoes.on_sent(net.now()), flow.cadence.size);
                net.send_datagram(Side::Client, id, framed(self.header, &datagram));
                flow.sent += 1;
            }
            wake_by(
                net,
                &mut self.alarm,
                flow.began_at + flow.cadence.due(flow.sent),
            );
        }
    }

    fn poll(&mut self, net: &mut Network, flow: u32, side: Side) -> Result<()> {
        let (peer, due) = &mut self.pairs[flow as usize - self.echoed.len()][side as usize];
        let now = net.now();
        let send =
            &mut |datagram: &[u8]| net.send_datagram(side, flow, framed(self.header, datagram));
        let next = peer.poll(now - self.began_at, send)?;
        *due = next.map(|at| (self.began_at + at).max(now + TIMER_GRAIN));
        wake_by(net, &mut self.alarm, due.unwrap_or(Duration::MAX));
        Ok(())
    }

    /// What has become of each echoed flow's datagrams so far.
    pub fn echoes(&self) -> Vec<Echoes> {
        self.echoed.iter().map(|flow| flow.echoes.clone()).collect()
    }

    /// What the ends of the other flows have received until `now`.
    pub fn tallies(&self, now: Duration) -> Vec<[Tally; 2]> {
        let pairs = self.pairs.iter().map(|ends| ends.each_ref());
        (pairs.map(|ends| ends.map(|(peer, _)| peer.tally(now - self.began_at)))).collect()
    }
}

fn framed(header: &[u8], payload: &[u8]) -> Bytes {
    [header, payload].concat().into()
}

fn wake_by(net: &mut Network, alarm: &mut Duration, due: Duration) {
    if due < *alarm {
        *alarm = due;
        net.after(due - net.now(), |_| {});
    }
}
