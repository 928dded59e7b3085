//! Measuring the timed part of a run.

use std::{cell::RefCell, rc::Rc, time::Duration};

use mpstack_sim::{Delivery, Network, Socket};

use super::{Delays, Playback, Timeline, reordering::Reassembly, timeline::subflows_by_path};
use crate::household::Record;

/// What the timed part of one run measured. Lists by path are in the scenario's order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    /// The time of each object, page load or video chunk. Bulk transfers have none.
    pub times_ms: Vec<f64>,
    /// The time of each object within the page loads, from its own request.
    pub object_ms: Vec<f64>,
    /// Bytes that the receiving application read.
    pub bytes: u64,
    /// Those bytes over the time in which a transfer was under way; for bulk, after the ramp.
    pub goodput_mbit: f64,
    /// Payload that arrived over each path, repeats included.
    pub path_bytes: Vec<u64>,
    /// Bytes that the scheduler duplicated or the connection reinjected.
    pub duplicate_bytes: u64,
    /// Bytes that subflows retransmitted.
    pub retransmitted_bytes: u64,
    /// How long segments waited for earlier ones.
    pub out_of_order: Delays,
    /// How often each path's congestion window was reset by idleness or a timeout.
    pub window_resets: Vec<u64>,
    /// For a bulk transfer, the longest time without a byte after the first.
    pub longest_gap_ms: Option<f64>,
    /// For a video.
    pub playback: Option<Playback>,
    /// If the setup asked for it.
    pub timeline: Option<Timeline>,
    /// For a household.
    pub household: Option<Record>,
    /// The links over time, as text, if the setup asked for it.
    pub link_log: String,
}

/// What the network's callbacks fill in.
#[derive(Default)]
struct Recording {
    streams: Vec<(Socket, Reassembly)>,
    out_of_order: Delays,
    timeline: Option<Timeline>,
}

pub(super) struct Meter {
    senders: Vec<Socket>,
    wants_timeline: bool,
    recording: Rc<RefCell<Recording>>,
    /// The counters when timing started.
    before: Outcome,
}

impl Meter {
    pub fn attach(net: &mut Network, senders: &[Socket], wants_timeline: bool) -> Self {
        let recording = Rc::<RefCell<Recording>>::default();
        let shared = recording.clone();
        net.on_delivery(move |delivery| shared.borrow_mut().on_delivery(delivery));
        Self {
            senders: senders.to_vec(),
            wants_timeline,
            recording,
            before: Outcome::default(),
        }
    }

    /// Starts timing, at a moment when no data is under way.
    pub fn start(&mut self, net: &mut Network) {
        self.before = self.counters(net);
        let stream = |&sender| (sender, Reassembly::starting_at(net.status(sender).queued));
        self.recording.borrow_mut().streams = self.senders.iter().map(stream).collect();
        if self.wants_timeline {
            self.recording.borrow_mut().timeline = Some(Timeline::new(net, self.senders[0]));
            keep_sampling(net, self.senders[0], self.recording.clone());
        }
    }

    /// Bytes that have arrived out of order and cannot be read yet.
    pub fn waiting_bytes(&self) -> u64 {
        let streams = &self.recording.borrow().streams;
        streams
            .iter()
            .map(|(_, stream)| stream.waiting_bytes())
            .sum()
    }

    /// Keeps the segment timeline to what has been recorded so far.
    pub fn end_segment_timeline(&self) {
        if let Some(timeline) = &mut self.recording.borrow_mut().timeline {
            timeline.end_segments();
        }
    }

    /// `busy` is the time in which a transfer was under way.
    pub fn finish(self, net: &mut Network, busy: Duration) -> Outcome {
        let (before, after, recording) = (&self.before, self.counters(net), self.recording.take());
        let each = |after: &[u64], before: &[u64]| {
            after
                .iter()
                .zip(before)
                .map(|(a, b)| a.saturating_sub(*b))
                .collect()
        };
        let bytes = after.bytes - before.bytes;
        Outcome {
            bytes,
            goodput_mbit: bytes as f64 * 8e-6 / busy.as_secs_f64(),
            path_bytes: each(&after.path_bytes, &before.path_bytes),
            duplicate_bytes: after.duplicate_bytes - before.duplicate_bytes,
            retransmitted_bytes: after.retransmitted_bytes - before.retransmitted_bytes,
            window_resets: each(&after.window_resets, &before.window_resets),
            out_of_order: recording.out_of_order,
            timeline: recording.timeline,
            ..Outcome::default()
        }
    }

    fn counters(&self, net: &mut Network) -> Outcome {
        let side = self.senders[0].side();
        let counters = net.endpoint(side).counters();
        let delivered = |path| net.traffic(path, side.other()).payload_delivered;
        let mut outcome = Outcome {
            path_bytes: (0..net.path_count()).map(delivered).collect(),
            duplicate_bytes: counters.duplicate_bytes,
            retransmitted_bytes: counters.retransmitted_bytes,
            window_resets: vec![0; net.path_count()],
            ..Outcome::default()
        };
        for &sender in &self.senders {
            outcome.bytes += net.status(sender.peer()).received;
            for (path, subflow) in subflows_by_path(net, sender) {
                outcome.window_resets[path] += subflow.window_resets;
            }
        }
        outcome
    }
}

fn keep_sampling(net: &mut Network, sender: Socket, recording: Rc<RefCell<Recording>>) {
    let interval =
        (recording.borrow_mut().timeline.as_mut()).map(|timeline| timeline.sample(net, sender));
    if let Some(interval) = interval {
        net.after(interval, move |net| keep_sampling(net, sender, recording));
    }
}

impl Recording {
    fn on_delivery(&mut self, delivery: &Delivery<'_>) {
        let Some(offset) = delivery.data_offset.filter(|_| delivery.payload_len > 0) else {
            return;
        };
        let mut streams = self.streams.iter_mut().enumerate();
        let Some((index, (_, stream))) =
            streams.find(|(_, (sender, _))| delivery.sender == Some(*sender))
        else {
            return;
        };
        let range = offset..offset + delivery.payload_len as u64;
        stream.on_segment(delivery.arrived_at, range, &mut self.out_of_order);
        if let Some(timeline) = self.timeline.as_mut().filter(|_| index == 0) {
            timeline.on_segment(delivery, offset);
        }
    }
}
