//! The packets that are out on one route: acknowledgements, losses and delays, for the shared
//! controller (RFC 9002).

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use mpstack_sched::{Instant, PathId};

use super::mtu::Mtu;
use super::quality::Quality;
use super::receipts::MAX_ACK_DELAY;
use crate::congestion::{Class, Delivered, Load, PathSettings, Rtt, RttSample, Share, Stamp};
use crate::datagram::piece::Piece;
use crate::datagram::transit::Transit;
use crate::datagram::wire::{Ack, timestamp};
use crate::tcp::reverse_queue::ReverseQueue;

/// What a packet of 1,500 bytes counts as. See [`charge`].
pub(in crate::datagram) const SEGMENT: u64 = 1425;
/// QUIC's 333 ms (RFC 9002 6.2.2) would hold a call's first repair back for a second.
const FIRST_RTT: Duration = Duration::from_millis(100);
/// RFC 9002 6.1.1.
const PACKET_THRESHOLD: u64 = 3;
/// The least allowance for a late acknowledgement: a busy host is this late to run either end.
const MIN_MARGIN: Duration = Duration::from_millis(15);
/// The allowance also covers the longest recent delay, up to this, and forgets half of it in so long.
const MAX_SPIKE: Duration = Duration::from_millis(120);
const SPIKE_HALF_LIFE: Duration = Duration::from_secs(2);
/// An acknowledgement that was held for longer says nothing of the spacing of packets.
const PROMPT: Duration = Duration::from_millis(1);
/// So many lost packets are remembered, to notice that they were only late.
const MAX_DOUBTED: usize = 32;
/// So many probes of a silent path are remembered, in case its round trip has grown.
const MAX_PROBES: usize = 8;
/// The most that one train adds to the window: its rate may be far too high.
const OPENING_SEGMENTS: u64 = 80;

/// The controller counts TCP's payload, which is 95% of a full packet on the wire.
fn charge(size: u16) -> u64 {
    (u64::from(size) + 28) * 19 / 20
}

pub(super) enum Content {
    Ping,
    MtuProbe,
    /// Part of a train that shows the link's rate.
    Padding,
    Data(Vec<Piece>),
}

struct Sent {
    number: u64,
    at: Instant,
    size: u16,
    content: Content,
    /// Only data and padding count as in flight.
    stamp: Option<Stamp>,
    /// What was in flight before it.
    ahead: u64,
    /// It is padded, or a probe behind padding. An idle path would keep its delay for many seconds.
    is_slowed: bool,
    /// Calls off the repair of its data, if it was rescued and then arrives.
    has_arrived: Option<Arc<AtomicBool>>,
}

impl Sent {
    fn charge(&self) -> u64 {
        self.stamp.map_or(0, |_| charge(self.size))
    }

    fn is_data(&self) -> bool {
        matches!(self.content, Content::Data(_))
    }

    fn is_mtu_probe(&self) -> bool {
        matches!(self.content, Content::MtuProbe)
    }

    fn hand_back(&mut self, lost: &mut Vec<Piece>) {
        if let Content::Data(pieces) = &mut self.content {
            lost.append(pieces);
        }
    }
}

pub(super) struct PathSender {
    pub share: Share,
    pub mtu: Mtu,
    pub rtt: Rtt,
    pub reverse_queue: ReverseQueue,
    pub quality: Quality,
    pub packets_lost: u64,
    sent: VecDeque<Sent>,
    in_flight: u64,
    /// One past the highest packet that was acknowledged.
    acked_end: u64,
    last_acked_at: Instant,
    /// By how much acknowledgements have lately been later than the smoothed round trip. WiFi and
    /// LTE stall for far longer than the mean deviation suggests.
    spike: Duration,
    recovering_since: Option<Instant>,
    doubted: VecDeque<u64>,
    /// How often a packet that was taken for lost has arrived.
    reorderings: u32,
}

impl PathSender {
    pub fn new(settings: PathSettings, mtu: Mtu) -> Self {
        let mut share = Share::new(settings, Rtt::guess(FIRST_RTT));
        share.set_mss(SEGMENT);
        Self {
            share,
            mtu,
            rtt: Rtt::guess(FIRST_RTT),
            reverse_queue: ReverseQueue::default(),
            quality: Quality::default(),
            packets_lost: 0,
            sent: VecDeque::new(),
            in_flight: 0,
            acked_end: 0,
            last_acked_at: Instant::ZERO,
            spike: Duration::ZERO,
            recovering_since: None,
            doubted: VecDeque::new(),
            reorderings: 0,
        }
    }

    fn load(&self) -> Load {
        Load {
            in_flight: self.in_flight,
            is_busy: self.in_flight > 0,
        }
    }

    /// Shows a scheduler the whole path. The tenants' turns decide how much of it a flow gets.
    pub fn describe(&self, view: &mut mpstack_sched::Path) {
        self.share.describe(Class::Sparse, view);
        view.last_acked_at = self.last_acked_at;
        view.in_recovery = self.recovering_since.is_some();
    }

    /// Returns what the packet counts as.
    pub fn on_sent(&mut self, now: Instant, number: u64, size: u16, content: Content) -> u64 {
        let counts = matches!(content, Content::Data(_) | Content::Padding);
        let is_slowed = match content {
            Content::Data(_) => false,
            Content::Ping => self
                .sent
                .back()
                .is_some_and(|last| last.is_slowed && !matches!(last.content, Content::Ping)),
            Content::MtuProbe | Content::Padding => true,
        };
        let sent = Sent {
            number,
            at: now,
            size,
            content,
            stamp: counts.then(|| self.share.on_sent(now, charge(size), true)),
            ahead: self.in_flight,
            is_slowed,
            has_arrived: None,
        };
        let bytes = sent.charge();
        self.in_flight += bytes;
        self.sent.push_back(sent);
        bytes
    }

    /// Takes an acknowledgement that left at `peer_time`. Returns the highest packet that it is the
    /// first to report, and the same for a scheduler, with the path left to fill in.
    pub fn on_ack(
        &mut self,
        now: Instant,
        ack: &Ack,
        peer_time: u32,
        lost: &mut Vec<Piece>,
    ) -> Option<(u64, mpstack_sched::Ack)> {
        let (mut bytes, mut newest_stamp, mut newest) = (0, None, None);
        let mut oldest_at = now;
        for range in ack.ranges.iter().rev() {
            let index = |number| self.sent.partition_point(|sent| sent.number < number);
            for sent in self.sent.drain(index(range.start)..index(range.end)) {
                self.mtu
                    .on_acked(sent.number, sent.size, sent.is_mtu_probe());
                self.quality.on_arrived();
                sent.has_arrived
                    .iter()
                    .for_each(|it| it.store(true, Relaxed));
                bytes += sent.charge();
                oldest_at = oldest_at.min(sent.at);
                newest_stamp = sent.stamp.or(newest_stamp);
                newest = Some(sent);
            }
            if self.doubted.iter().any(|number| range.contains(number)) {
                self.doubted.clear();
                self.reorderings += 1;
                self.share.undo_recovery();
            }
        }
        let newest = newest?;
        let late = (now.since(oldest_at)).saturating_sub(self.rtt.smoothed() + MAX_ACK_DELAY);
        let halvings = (now.since(self.last_acked_at)).div_duration_f64(SPIKE_HALF_LIFE);
        self.spike = (self.spike.mul_f64((-halvings).exp2())).max(late.min(MAX_SPIKE));
        (self.in_flight, self.last_acked_at) = (self.in_flight - bytes, now);
        let is_timed = newest.number + 1 == ack.ranges[0].end && newest.number >= self.acked_end;
        let rtt = is_timed.then(|| self.measure(now, &newest, ack.delay, peer_time));
        self.acked_end = self.acked_end.max(newest.number + 1);

        let pending = newest_stamp.map(|stamp| {
            let sample = rtt.map(|rtt| RttSample {
                rtt,
                reverse_queue: self.reverse_queue.within(rtt),
            });
            let delivered = Delivered {
                bytes,
                newest: Some(stamp),
                unambiguous: newest.stamp,
                sample,
                is_prompt: ack.delay <= PROMPT,
            };
            self.share.begin_ack(now, delivered, self.load())
        });
        if let (Some(rtt), None) = (rtt, &pending) {
            self.share.on_rtt_sample(now, rtt);
        }
        if (self.recovering_since.take_if(|since| newest.at > *since)).is_some() {
            self.share.end_recovery();
        }
        let lost_bytes = self.detect_losses(now, pending.is_none(), lost);
        self.share
            .finish_ack(now, pending, lost_bytes, self.load(), &[]);
        if matches!(newest.content, Content::Padding) && self.in_flight == 0 {
            self.open_window();
        }
        let arrived_at = now.saturating_sub(ack.delay).max(newest.at);
        let mut report = mpstack_sched::Ack::new(PathId::new(0), arrived_at, newest.at);
        (report.bytes, report.in_flight_at_send) = (bytes, newest.ahead + newest.charge());
        Some((newest.number, report))
    }

    /// After a train, the window gets a head start on the slow start of a transfer inside, which
    /// would take our queue for the link's.
    fn open_window(&mut self) {
        let rates = self.share.rates();
        let holds = (rates.link as f64 * self.rtt.minimum().as_secs_f64()) as u64;
        if rates.is_starting && holds > 0 {
            self.share
                .seed(holds.min(OPENING_SEGMENTS * SEGMENT), rates.link);
        }
    }

    fn measure(&mut self, now: Instant, sent: &Sent, held: Duration, peer_time: u32) -> Duration {
        let rtt = (now.since(sent.at).saturating_sub(held)).max(Duration::from_micros(10));
        self.rtt.update(now, rtt);
        let arrived = peer_time.wrapping_sub(held.as_micros() as u32);
        let sample = Transit::from_micros(arrived.wrapping_sub(timestamp(sent.at)));
        if !sent.is_slowed || self.quality.transit().is_none() {
            self.quality.on_sample(now, sample, self.in_flight > 0);
        }
        rtt
    }

    /// When the oldest packet that another has overtaken counts as lost (RFC 9002 6.1.2). The
    /// allowance grows each time that it proves too short (RFC 8985 6.2).
    pub fn loss_deadline(&self) -> Option<Instant> {
        let oldest = self
            .sent
            .front()
            .filter(|sent| sent.number < self.acked_end)?;
        let rtt = self.rtt.smoothed().max(self.rtt.latest());
        let allowance = (rtt / 8).max(PROMPT) * (1 + self.reorderings.min(7));
        Some(oldest.at + rtt + allowance)
    }

    fn detect_losses(&mut self, now: Instant, is_unseen: bool, lost: &mut Vec<Piece>) -> u64 {
        let (mut bytes, mut last_sent_at, mut has_lost) = (0, Instant::ZERO, false);
        while let Some(deadline) = self.loss_deadline()
            && let Some(mut sent) = self.sent.pop_front_if(|sent| {
                let is_overtaken = self.acked_end - sent.number > PACKET_THRESHOLD;
                deadline <= now || (is_overtaken && self.reorderings == 0)
            })
        {
            self.mtu
                .on_lost(now, sent.number, sent.size, sent.is_mtu_probe());
            has_lost |= !sent.is_mtu_probe();
            if sent.stamp.is_some() {
                (bytes, last_sent_at) = (bytes + sent.charge(), sent.at);
                self.packets_lost += u64::from(sent.is_data());
                sent.hand_back(lost);
                if self.doubted.len() == MAX_DOUBTED {
                    self.doubted.pop_front();
                }
                self.doubted.push_back(sent.number);
            }
        }
        if has_lost {
            self.quality.on_loss();
        }
        if bytes > 0 {
            self.in_flight -= bytes;
            self.share.on_lost(bytes, last_sent_at, is_unseen);
            self.begin_recovery(now, last_sent_at);
        }
        bytes
    }

    fn begin_recovery(&mut self, now: Instant, sent_at: Instant) {
        if self.recovering_since.is_none() {
            self.recovering_since = Some(now);
            self.share.begin_recovery(now, sent_at);
        }
    }

    pub fn on_loss_timer(&mut self, now: Instant, lost: &mut Vec<Piece>) {
        if self.detect_losses(now, true, lost) > 0 {
            self.share.set_load(self.load());
        }
    }

    fn margin(&self) -> Duration {
        (4 * self.rtt.deviation()).max(MIN_MARGIN + self.spike) + MAX_ACK_DELAY
    }

    /// How long an acknowledgement may take (RFC 9002 6.2.1).
    pub fn timeout(&self) -> Duration {
        self.rtt.smoothed() + self.margin()
    }

    /// When the path has been quiet for too long, unless an acknowledgement comes. Data waits no
    /// longer than `limit`.
    pub fn timeout_at(&self, limit: Option<Duration>) -> Option<Instant> {
        let awaited = |sent: &&Sent| sent.number >= self.acked_end && !sent.is_mtu_probe();
        let oldest = self.sent.iter().find(awaited)?;
        let at = (oldest.at + self.timeout()).max(self.last_acked_at + self.margin());
        let is_held = |sent: &&Sent| sent.is_data() && sent.has_arrived.is_none();
        let overdue = limit.and_then(|limit| Some(self.sent.iter().find(is_held)?.at + limit));
        Some(overdue.map_or(at, |overdue| overdue.min(at)))
    }

    /// Hands back all data for other paths to carry. It still counts as in flight here.
    pub fn rescue(&mut self, lost: &mut Vec<Piece>) {
        for sent in self.sent.iter_mut().filter(|sent| sent.is_data()) {
            let first = lost.len();
            sent.hand_back(lost);
            let has_arrived = sent.has_arrived.get_or_insert_default();
            for piece in &mut lost[first..] {
                piece.has_arrived = Some(has_arrived.clone());
            }
        }
    }

    /// Stops waiting for all but the last probes. The controller hears of one loss and no timeout,
    /// because TCP may still pass where UDP does not.
    pub fn give_up(&mut self, now: Instant, lost: &mut Vec<Piece>) {
        self.rescue(lost);
        let data = self.sent.iter().filter(|sent| sent.stamp.is_some());
        self.packets_lost += data.clone().filter(|sent| sent.is_data()).count() as u64;
        if let Some(sent_at) = data.map(|sent| sent.at).next_back() {
            self.begin_recovery(now, sent_at);
        }
        self.sent
            .retain(|sent| matches!(sent.content, Content::Ping));
        self.sent
            .drain(..self.sent.len().saturating_sub(MAX_PROBES));
        self.in_flight = 0;
        self.share.set_load(self.load());
        self.mtu.on_outage();
    }
}
