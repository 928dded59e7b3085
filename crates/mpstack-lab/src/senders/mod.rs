//! Other people's QUIC and WebRTC, which react to delay and loss as real programs do. They do no
//! I/O, so the same code runs on the simulator's clock and on sockets.

mod hystart;
mod plaintext;
mod quic;
mod webrtc;

use std::{
    iter::repeat_n,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::Result;
use serde::Serialize;

use crate::{
    scenario::Household,
    stats::{mean, rounded},
};

/// What the client and the server believe their addresses to be.
const ADDRESSES: [SocketAddr; 2] = [
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 4000),
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)), 4000),
];

/// One end of a flow. Times count from any origin near zero.
pub trait Peer: Send {
    /// Takes a datagram from the other end. Call [`poll`](Self::poll) next.
    fn receive(&mut self, now: Duration, datagram: &[u8]) -> Result<()>;

    /// Sends what is due, and returns when more is.
    fn poll(&mut self, now: Duration, send: &mut dyn FnMut(&[u8])) -> Result<Option<Duration>>;

    /// What this end has received until `now`.
    fn tally(&self, now: Duration) -> Tally;
}

/// What one end of a flow has received.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    /// Bytes of the stream in order, or of whole video frames.
    pub bytes: u64,
    /// How long the picture has stood still.
    pub frozen: Duration,
}

/// What each pair of ends has received between two readings.
pub fn between(before: &[[Tally; 2]], after: &[[Tally; 2]]) -> Vec<[Tally; 2]> {
    let since = |before: Tally, after: Tally| Tally {
        bytes: after.bytes - before.bytes,
        frozen: after.frozen.saturating_sub(before.frozen),
    };
    let pairs = before.iter().zip(after);
    pairs
        .map(|(before, after)| [0, 1].map(|end| since(before[end], after[end])))
        .collect()
}

/// The client's and the server's end of a household's QUIC downloads, QUIC uploads and WebRTC calls,
/// in that order.
pub fn pairs(household: &Household, seed: u64) -> Result<Vec<[Box<dyn Peer>; 2]>> {
    let uploads =
        repeat_n(false, household.quic.downloads).chain(repeat_n(true, household.quic.uploads));
    let transfers = uploads.map(|upload| quic::pair(upload, household.quic_cc, seed));
    let calls = (0..household.webrtc).map(|_| webrtc::pair(household.webrtc_mbit, seed));
    transfers.chain(calls).collect()
}

/// The results of those flows. Each is absent if the household has none of its kind.
#[derive(Clone, Debug, Default, Serialize)]
pub struct SenderFigures {
    /// The goodput of the QUIC downloads together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quic_down_mbit: Option<f64>,
    /// The same for the uploads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quic_up_mbit: Option<f64>,
    /// The video that reaches the client, in the mean call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub webrtc_down_mbit: Option<f64>,
    /// The video that reaches the server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub webrtc_up_mbit: Option<f64>,
    /// How long the picture stood still, at the end where that was longest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub webrtc_frozen_s: Option<f64>,
}

impl SenderFigures {
    /// Means over runs, each with the timed tallies of the household's [`pairs`].
    pub fn new(household: &Household, runs: &[&[[Tally; 2]]]) -> Self {
        let downloads = 0..household.quic.downloads;
        let uploads = downloads.end..downloads.end + household.quic.uploads;
        let calls = uploads.end..uploads.end + household.webrtc;
        let average = |flows: &std::ops::Range<usize>, of: &dyn Fn(&[[Tally; 2]]) -> f64| {
            let values: Vec<_> = runs.iter().map(|run| of(&run[flows.clone()])).collect();
            (!flows.is_empty()).then(|| rounded(mean(&values)))
        };
        let mbit = |flows: &[[Tally; 2]], end: usize| {
            let bytes: u64 = flows.iter().map(|ends| ends[end].bytes).sum();
            bytes as f64 * 8e-6 / household.duration.as_secs_f64()
        };
        let frozen = |flows: &[[Tally; 2]]| {
            let longest = flows.iter().flatten().map(|end| end.frozen).max();
            longest.unwrap_or_default().as_secs_f64()
        };
        Self {
            quic_down_mbit: average(&downloads, &|flows| mbit(flows, 0)),
            quic_up_mbit: average(&uploads, &|flows| mbit(flows, 1)),
            webrtc_down_mbit: average(&calls, &|flows| mbit(flows, 0) / flows.len() as f64),
            webrtc_up_mbit: average(&calls, &|flows| mbit(flows, 1) / flows.len() as f64),
            webrtc_frozen_s: average(&calls, &frozen),
        }
    }

    /// The figures as text, in the order of the fields.
    pub fn cells(&self) -> [String; 5] {
        let all = [
            self.quic_down_mbit,
            self.quic_up_mbit,
            self.webrtc_down_mbit,
            self.webrtc_up_mbit,
            self.webrtc_frozen_s,
        ];
        all.map(|figure| {
            figure
                .map(|value| format!("{value:.2}"))
                .unwrap_or_default()
        })
    }
}
