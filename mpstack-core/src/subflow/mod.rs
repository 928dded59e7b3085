//! What MPTCP adds to one TCP connection. A subflow knows nothing of its siblings or of the streams.

mod ending;
mod gauge;
mod liveness;
mod mappings;
mod set;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use mpstack_sched::{Flight, Instant, PathId};

pub(crate) use ending::{Ending, reset_reason};
pub(crate) use liveness::{Circumstances, Heard};
pub(crate) use mappings::Received;
pub(crate) use set::{SubflowId, Subflows};

use self::gauge::Gauge;
use self::liveness::Liveness;
use self::mappings::Mappings;
use crate::congestion::Class;
use crate::tcp::{Mapping, Scoreboard, SubflowSeq, Tcb};
use crate::wire::Path;
use crate::{SubflowState, SubflowStats};

/// How far a subflow's MPTCP handshake has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// It is opening the connection.
    First,
    /// Its SYN got a plain answer, which we leave unacknowledged while other paths are asked.
    Held,
    Joining {
        local_nonce: u32,
        remote_nonce: u32,
    },
    /// We sent the join's third packet, and may not send data until it is acknowledged (RFC 8684 3.2).
    AwaitingAck {
        hmac: [u8; 20],
    },
    Ready,
}

/// A point where a subflow and the stream line up, with everything after it in step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Anchor {
    pub seq: SubflowSeq,
    pub offset: u64,
}

impl Anchor {
    pub const START: Self = Self {
        seq: SubflowSeq::FIRST_DATA,
        offset: 0,
    };

    pub fn offset_of(&self, seq: SubflowSeq) -> u64 {
        self.offset + (seq - self.seq)
    }
}

pub(crate) struct Subflow {
    id: SubflowId,
    has_ended: bool,
    pub tcb: Tcb,
    pub stage: Stage,
    /// Its slot with the scheduler, while it can take new data.
    pub slot: Option<PathId>,
    pub local_id: u8,
    pub remote_id: u8,
    pub local_backup: bool,
    pub remote_backup: bool,
    pub liveness: Liveness,
    pub gauge: Gauge,
    /// It gets no new data: another connection has found its path silent, and a sibling can take over.
    pub is_shunned: bool,
    pub created_at: Instant,
    pub estimates_shared_at: Instant,
    pub data_fin_due: bool,
    pub mappings: Mappings,
    /// ACKs of new data in a row that carried no MPTCP option.
    pub bare_acks: u8,
    /// The start of the current run of consecutive mappings.
    pub run: Anchor,
    /// What it has carried that has no DATA_ACK yet, and when that left.
    carried: VecDeque<(Range<u64>, Instant)>,
}

impl Subflow {
    pub fn new(now: Instant, tcb: Tcb, stage: Stage) -> Self {
        Self {
            id: SubflowId::default(),
            has_ended: false,
            tcb,
            stage,
            slot: None,
            local_id: 0,
            remote_id: 0,
            local_backup: false,
            remote_backup: false,
            liveness: Liveness::new(now),
            gauge: Gauge::default(),
            is_shunned: false,
            created_at: now,
            estimates_shared_at: now,
            data_fin_due: false,
            mappings: Mappings::default(),
            bare_acks: 0,
            run: Anchor::START,
            carried: VecDeque::new(),
        }
    }

    pub fn id(&self) -> SubflowId {
        self.id
    }

    pub fn path(&self) -> Path {
        self.tcb.tuple.path()
    }

    pub fn srtt(&self) -> Duration {
        self.tcb.sender.rtt.smoothed()
    }

    /// The share of segments that its path loses.
    pub fn loss(&self) -> f64 {
        self.tcb.sender.share.loss().share()
    }

    pub fn rto(&self) -> Duration {
        self.tcb.sender.rtt.timeout()
    }

    pub fn scoreboard(&self) -> &Scoreboard {
        &self.tcb.sender.scoreboard
    }

    /// The subflow as a scheduler sees it, while it has a slot.
    pub fn describe(&self, class: Class) -> Option<mpstack_sched::Path> {
        let mut path = mpstack_sched::Path::new(self.slot?);
        self.tcb.sender.describe(class, &mut path);
        path.backup = self.is_backup();
        Some(path)
    }

    /// Its share of the path in bytes per second, once that has been measured.
    pub fn bandwidth(&self) -> Option<u64> {
        let link_rate = self.describe(Class::Bulk)?.link_rate;
        let gauged = self.gauge.rate(self.tcb.sender.share.rate_measured_at());
        // The lower counts: behind a policer the gauge reads the line rate, which cannot be sustained.
        gauged
            .into_iter()
            .chain((link_rate > 0).then_some(link_rate))
            .min()
    }

    /// When the spacing of ACKs last confirmed [`Self::bandwidth`]. A gauge reading well above the
    /// controller's estimate confirms nothing.
    pub fn measured_at(&self) -> Instant {
        let path = self.tcb.sender.share.experience();
        match self.gauge.rate(path.measured_at) {
            Some(rate) if rate <= path.link_rate + path.link_rate / 16 => {
                path.measured_at.max(self.gauge.sampled_at())
            }
            _ => path.measured_at,
        }
    }

    /// When the oldest of its data without a DATA_ACK first left.
    pub fn oldest_carried(&self) -> Option<Instant> {
        self.carried.front().map(|&(_, sent_at)| sent_at)
    }

    /// Sends a keepalive probe, unless one is outstanding.
    pub fn probe(&mut self, now: Instant) {
        self.liveness.probe(now, &mut self.tcb);
    }

    pub fn is_backup(&self) -> bool {
        self.local_backup || self.remote_backup
    }

    /// Whether it can take new data now.
    pub fn is_working(&self) -> bool {
        self.slot.is_some() && !self.liveness.is_silent()
    }

    pub fn send(&mut self, now: Instant, mapping: Mapping, local_queue: u32) {
        debug_assert!(self.is_working() && self.tcb.can_send());
        debug_assert_eq!(mapping.seq, self.scoreboard().next());
        if self.run.offset_of(mapping.seq) != mapping.offset {
            self.run = Anchor {
                seq: mapping.seq,
                offset: mapping.offset,
            };
        }
        self.carried
            .push_back((mapping.offsets(&(mapping.seq..mapping.end())), now));
        self.tcb.sender.send(now, mapping, local_queue);
    }

    pub fn forget_below(&mut self, acked: u64) {
        while self
            .carried
            .pop_front_if(|(range, _)| range.end <= acked)
            .is_some()
        {}
    }

    /// The peer may have confirmed these on the subflow and still not have them in the stream.
    pub fn carried(&self) -> impl Iterator<Item = Range<u64>> {
        self.carried.iter().map(|(range, _)| range.clone())
    }

    /// The transmission of the byte at the DATA_ACK, if this subflow made it. Offsets on a subflow
    /// mostly rise, so it is among the oldest.
    pub fn flight_holding(&self, acked: u64) -> Option<Flight> {
        let (range, sent_at) = self
            .carried
            .iter()
            .take(4)
            .find(|(range, _)| range.contains(&acked))?;
        Some(Flight::new(self.slot?, range.clone(), *sent_at))
    }

    pub fn shrink(&mut self) {
        self.carried.shrink_to_fit();
        self.tcb.sender.scoreboard.shrink();
    }

    pub fn stats(&self, is_client: bool) -> SubflowStats {
        let path = self.tcb.sender.share.experience();
        let sender = &self.tcb.sender;
        let state = match self.stage {
            Stage::Ready if self.is_working() => SubflowState::Active,
            Stage::Ready if self.slot.is_some() => SubflowState::Silent,
            Stage::Ready => SubflowState::Closing,
            _ => SubflowState::Joining,
        };
        SubflowStats {
            local: self.tcb.tuple.local,
            remote: self.tcb.tuple.remote,
            state,
            backup: self.is_backup(),
            srtt: sender.rtt.smoothed(),
            min_rtt: sender.rtt.minimum(),
            cwnd: sender.share.cwnd(),
            in_flight: sender.scoreboard.in_flight(),
            mss: sender.mss(),
            bytes_sent: sender.bytes_sent,
            bytes_retransmitted: sender.bytes_retransmitted,
            bytes_received: self.tcb.receiver.bytes_received,
            window_resets: sender.window_resets,
            bandwidth: self.bandwidth().map(|rate| 8 * rate),
            capacity: (path.link_rate > 0).then_some(8 * path.link_rate),
            metered: sender.share.is_metered(),
            reserve: sender.share.reserve(),
            loss: path.loss.share(),
            measured_loss: path.loss.measured(),
            client_address_id: if is_client {
                self.local_id
            } else {
                self.remote_id
            },
        }
    }
}
