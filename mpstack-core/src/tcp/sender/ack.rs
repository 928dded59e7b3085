//! What each ACK changes for the sender.

use std::ops::Range;
use std::time::Duration;

use mpstack_sched::{Ack, Instant, PathId};

use super::Sender;
use crate::tcp::SubflowSeq;
use crate::tcp::congestion::{AckInfo, Sibling};
use crate::tcp::recovery::{Burst, Delivery};

/// The parts of a segment that matter to the sender.
pub(crate) struct AckFields<'a> {
    pub ack: SubflowSeq,
    pub blocks: &'a [Range<SubflowSeq>],
    /// A D-SACK (RFC 2883).
    pub duplicate_block: Option<Range<SubflowSeq>>,
    pub echo: Option<u32>,
    /// How old the echoed timestamp is.
    pub echo_age: Option<Duration>,
    /// A duplicate ACK as RFC 5681 defines it.
    pub is_duplicate: bool,
}

#[derive(Debug, Default)]
pub(crate) struct AckOutcome {
    /// Whether SND.UNA moved.
    pub advanced: bool,
    /// Bytes newly delivered, cumulatively or by SACK.
    pub delivered: u64,
    /// Whether a response to loss began.
    pub congested: bool,
    sample: Option<(Burst, SubflowSeq)>,
}

impl AckOutcome {
    pub fn for_scheduler(&self, path: PathId, now: Instant) -> Option<Ack> {
        let (burst, end) = self.sample?;
        let mut ack = Ack::new(path, now, burst.stamp.sent_at);
        ack.bytes = self.delivered;
        ack.in_flight_at_send = u64::from(burst.in_flight_before) + (end - burst.mapping.seq);
        ack.local_queue_at_send = burst.local_queue;
        Some(ack)
    }
}

impl Sender {
    /// `siblings` are the connection's other subflows, if the congestion control is coupled.
    pub fn on_ack(
        &mut self,
        now: Instant,
        fields: &AckFields<'_>,
        siblings: &[Sibling],
    ) -> AckOutcome {
        if self.scoreboard.is_empty() && fields.duplicate_block.is_none() {
            return AckOutcome::default();
        }
        let prior_in_flight = self.scoreboard.in_flight();
        let advanced = fields.ack > self.scoreboard.unacked();
        let delivery =
            self.scoreboard
                .acknowledge(now, fields.ack, fields.blocks, self.rtt.minimum());
        let rtt_sample = match delivery.unambiguous {
            Some((burst, _)) => Some(now.since(burst.stamp.sent_at)),
            // RFC 7323 4.1. The clock ticks in milliseconds, which must not lower the minimum.
            None => fields
                .echo_age
                .filter(|_| advanced && delivery.bytes > 0)
                .map(|age| age.max(self.rtt.minimum())),
        };
        if let Some(sample) = rtt_sample {
            self.rtt.update(now, sample);
        }
        let round_started = delivery.bytes > 0 && self.measure_rate(now, fields, &delivery);
        let (lost, congested) = self.recover(now, fields, advanced, &delivery);
        if delivery.bytes > 0 {
            self.last_acked_at = now;
            self.waiting_since = now;
            let segments = |bytes: u64| bytes as f64 / self.window.mss as f64;
            self.loss.update(segments(delivery.bytes), segments(lost));
            self.validation
                .on_ack(round_started, self.scoreboard.in_flight());
            let info = AckInfo {
                now,
                bytes: delivery.bytes,
                lost,
                prior_in_flight,
                in_flight: self.scoreboard.in_flight(),
                rtt: &self.rtt,
                rtt_sample,
                sent_into_empty_path: delivery
                    .unambiguous
                    .is_some_and(|(burst, _)| burst.in_flight_before == 0),
                rate: &self.rate,
                round_started,
                app_limited: delivery.newest.is_none_or(|(stamp, _)| stamp.app_limited),
                may_grow: !self.recovery.is_fast() && self.validation.is_used(&self.window),
                own: self.as_sibling(),
                siblings,
            };
            self.controller.on_ack(&mut self.window, &info);
            if self.controller.holds_back() {
                self.on_app_limited();
            }
        }
        self.update_pacing_rate();
        AckOutcome {
            advanced,
            delivered: delivery.bytes,
            congested,
            sample: delivery.unambiguous,
        }
    }

    fn measure_rate(&mut self, now: Instant, fields: &AckFields<'_>, delivery: &Delivery) -> bool {
        let min_rtt = self.rtt.minimum();
        let drained = self.scoreboard.in_flight() == 0;
        // The ACK of a lone last segment may have been delayed, and one that a retransmission
        // brought on says nothing of spacing.
        let is_prompt =
            (!drained || delivery.bytes > self.window.mss) && fields.duplicate_block.is_none();
        let is_newest = |burst: &Burst| {
            delivery
                .newest
                .is_some_and(|(stamp, _)| stamp.sent_at == burst.stamp.sent_at)
        };
        if let Some((burst, _)) = delivery
            .unambiguous
            .filter(|(burst, _)| is_prompt && is_newest(burst))
        {
            self.rate
                .extend_train(now, delivery.bytes, &burst.stamp, min_rtt);
        }
        if drained {
            self.rate.end_train();
        }
        self.rate.on_delivery(
            now,
            delivery.bytes,
            delivery.newest.as_ref().map(|(stamp, _)| stamp),
            min_rtt,
        )
    }
}
