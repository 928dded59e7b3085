//! What enters the outgoing stream, and when: writes within the buffer's limits, and frames in time.

use std::time::Duration;

use mpstack_sched::Instant;

use super::Connection;
use super::forecast::Forecast;
use crate::Event;
use crate::host::Host;
use crate::send_queue::SendQueue;

/// A writer is woken once this part of the buffer is free, or this many bytes. Waking it for every
/// ACK would have it write in crumbs.
const WAKE_PART: u64 = 8;
const WAKE_BYTES: u64 = 256 << 10;

impl Connection {
    /// Adds `length` bytes to the stream with `push`.
    pub(super) fn append(
        &mut self,
        now: Instant,
        host: &mut Host,
        length: usize,
        was_cut: bool,
        push: impl FnOnce(&mut SendQueue),
    ) {
        let outbound = &mut self.outbound;
        if outbound.unacknowledged() == 0 {
            outbound.progress_at = now;
            self.manager.on_activity(now);
            for subflow in self.subflows.working_mut() {
                host.paths.estimates.seed(now, &mut subflow.tcb);
            }
        }
        if outbound.backlog.unsent() == 0 {
            self.flow.on_resume(now);
        }
        let start = outbound.queue.end();
        push(&mut outbound.queue);
        outbound.backlog.push(length as u64);
        (outbound.objects).on_write(now, start..start + length as u64, was_cut);
        self.planning.is_stale = true;
        self.record_memory(&mut host.memory);
    }

    /// What the send buffer has left, and what the limit on unsent bytes has.
    pub(super) fn room(&self, host: &Host) -> u64 {
        let outbound = &self.outbound;
        let held = outbound.unacknowledged() + outbound.frames.bytes();
        let limit = self.config.unsent_limit.unwrap_or(u64::MAX);
        (self.send_buffer(host).saturating_sub(held)).min(limit.saturating_sub(outbound.unsent()))
    }

    pub(super) fn wake_writer(&mut self, host: &mut Host) {
        if !self.outbound.writer_waits {
            return;
        }
        let enough = (self.send_buffer(host) / WAKE_PART).min(WAKE_BYTES);
        let enough =
            (self.config.unsent_limit).map_or(enough, |limit| enough.min(limit.div_ceil(2)));
        if self.room(host) >= enough {
            self.outbound.writer_waits = false;
            self.notify(host, Event::Writable);
        }
    }

    /// For data that follows `ahead` unsent bytes.
    pub(super) fn forecast(&self, now: Instant, ahead: u64) -> Forecast {
        let (outbound, class) = (&self.outbound, self.class());
        let overdue = match outbound.unacknowledged() {
            0 => Duration::ZERO,
            _ => (now.since(outbound.progress_at)).saturating_sub(self.subflows.slowest_rtt()),
        };
        let paths = self
            .usable()
            .filter_map(|subflow| Some((subflow.describe(class)?, subflow.bandwidth())));
        Forecast::new(paths, ahead, overdue)
    }

    /// Lets the next frame into the stream if its first byte can leave now.
    pub(super) fn admit_frame(&mut self, now: Instant, host: &mut Host) {
        while !self.outbound.frames.is_empty()
            && self.outbound.backlog.unsent() == 0
            && self.outbound.reinjections.is_empty()
            && self.quickest_with_room(now).is_some()
        {
            let (forecast, is_idle) = (self.forecast(now, 0), self.outbound.unacknowledged() == 0);
            let dropped = |report| {
                host.events
                    .push_back((self.id, Event::FrameDropped(report)))
            };
            if let Some(frame) = self.outbound.frames.next(now, &forecast, is_idle, dropped) {
                let (start, size) = (self.outbound.queue.end(), frame.data.len());
                self.append(now, host, size, false, |queue| queue.push(frame.data));
                let range = start..start + size as u64;
                (self.outbound.objects).claim(frame.id, range, frame.queued_at);
                self.report_objects(now, host);
            }
            self.wake_writer(host);
        }
    }

    pub(super) fn drop_overdue_frames(&mut self, now: Instant, host: &mut Host) {
        if self.outbound.frames.deadline().is_some_and(|at| at <= now) {
            let dropped = |report| {
                host.events
                    .push_back((self.id, Event::FrameDropped(report)))
            };
            self.outbound.frames.drop_overdue(now, dropped);
            self.wake_writer(host);
        }
    }
}
