//! Frames that wait outside the stream, so that a late one can still be dropped whole.
//!
//! Bytes in the stream cannot be taken back. A frame therefore enters it only when all before it
//! have left and a subflow has room for its first segment.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use mpstack_sched::Instant;

use super::forecast::Forecast;
use crate::ObjectReport;

/// Bounds the scan for deadlines, which visits every waiting frame.
const MAX_WAITING: usize = 1024;
/// Only sending shows that a path has become faster. After dropping every frame for this long, an
/// idle connection sends one whatever the estimate of its bandwidth.
const TRIAL_AFTER: Duration = Duration::from_secs(1);

/// Bytes that are sent as a unit or not at all.
///
/// Nothing is added to the stream, so a receiver must find the boundaries in the data itself.
#[derive(Clone, Debug)]
#[must_use]
pub struct Frame {
    data: Bytes,
    deadline: Option<Duration>,
    priority: i32,
}

impl Frame {
    /// A frame that is never dropped, with priority 0.
    pub fn new(data: impl Into<Bytes>) -> Self {
        Self {
            data: data.into(),
            deadline: None,
            priority: 0,
        }
    }

    /// Drops the frame unless its last byte is expected at the peer within this time, counted from
    /// when the stream takes it. Once its first byte has left it is delivered, however late.
    pub fn deadline(mut self, within: Duration) -> Self {
        self.deadline = Some(within);
        self
    }

    /// Among waiting frames the highest priority goes first, and equals keep their order.
    pub fn priority(mut self, priority: i32) -> Self {
        self.priority = priority;
        self
    }

    pub(super) fn size(&self) -> u64 {
        self.data.len() as u64
    }
}

#[derive(Debug)]
pub(super) struct Waiting {
    pub id: u64,
    pub data: Bytes,
    pub queued_at: Instant,
    due_at: Option<Instant>,
    priority: i32,
}

impl Waiting {
    fn report(&self, now: Instant) -> ObjectReport {
        ObjectReport {
            id: self.id,
            size: self.data.len() as u64,
            elapsed: now.since(self.queued_at),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct FrameQueue {
    /// In the order of sending.
    waiting: VecDeque<Waiting>,
    bytes: u64,
    /// Since when every frame has been dropped.
    dropping_since: Option<Instant>,
    dropped: Vec<ObjectReport>,
}

impl FrameQueue {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn is_full(&self) -> bool {
        self.waiting.len() >= MAX_WAITING
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn push(&mut self, now: Instant, id: u64, frame: &Frame) {
        let place = (self.waiting).partition_point(|other| other.priority >= frame.priority);
        self.bytes += frame.size();
        let waiting = Waiting {
            id,
            data: frame.data.clone(),
            queued_at: now,
            due_at: frame.deadline.map(|within| now + within),
            priority: frame.priority,
        };
        self.waiting.insert(place, waiting);
    }

    /// The frames that were dropped since the last call.
    pub fn take_dropped(&mut self) -> Vec<ObjectReport> {
        std::mem::take(&mut self.dropped)
    }

    /// Reports every frame that has not entered the stream.
    pub fn drop_all(self, now: Instant) -> impl Iterator<Item = ObjectReport> {
        let waiting = self.waiting.into_iter().map(move |frame| frame.report(now));
        self.dropped.into_iter().chain(waiting)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.waiting.iter().filter_map(|frame| frame.due_at).min()
    }

    pub fn drop_overdue(&mut self, now: Instant) {
        self.waiting.retain(|frame| {
            let is_overdue = frame.due_at.is_some_and(|at| at <= now);
            if is_overdue {
                self.bytes -= frame.data.len() as u64;
                self.dropped.push(frame.report(now));
            }
            !is_overdue
        });
    }

    /// The first frame that can arrive in time. Those before it are dropped.
    pub fn next(&mut self, now: Instant, forecast: &Forecast, is_idle: bool) -> Option<Waiting> {
        while let Some(frame) = self.waiting.pop_front() {
            let size = frame.data.len() as u64;
            self.bytes -= size;
            let since = *self.dropping_since.get_or_insert(now);
            let is_trial = is_idle && now.since(since) >= TRIAL_AFTER;
            let takes = forecast.delivery_time(if is_trial { 0 } else { size });
            if (frame.due_at).is_none_or(|at| takes.is_some_and(|takes| now + takes <= at)) {
                self.dropping_since = None;
                return Some(frame);
            }
            self.dropped.push(frame.report(now));
        }
        None
    }
}
