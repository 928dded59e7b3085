//! Object boundaries in the outgoing stream. They only advise the scheduler, so a wrong one harms nothing.

use std::collections::VecDeque;
use std::ops::Range;

use mpstack_sched::{Instant, Object};

use crate::{ObjectReport, StreamError};

/// Bounds the memory that an application can take by declaring objects without writing them.
const MAX_DECLARED: usize = 4096;
/// Past this many objects, undeclared writes join the one before.
const MAX_UNDECLARED: usize = 1024;
/// No stream gets this far, and sums of such offsets do not overflow.
const MAX_OFFSET: u64 = 1 << 60;

#[derive(Debug)]
struct Declared {
    id: u64,
    range: Range<u64>,
    started_at: Instant,
    /// Its end is where the writer put it, and no guess.
    is_ended: bool,
}

#[derive(Debug, Default)]
pub(super) struct Objects {
    /// Those from `first` on are not acknowledged yet.
    all: Vec<Object>,
    first: usize,
    declared: VecDeque<Declared>,
    declared_end: u64,
    next_id: u64,
    /// When the first byte past the last declared object was written.
    undeclared_since: Option<Instant>,
    /// Whether the buffer cut the last write short, so that the next one continues it.
    last_write_was_cut: bool,
}

impl Objects {
    pub fn pending(&self) -> &[Object] {
        &self.all[self.first..]
    }

    pub fn declare(&mut self, now: Instant, written: u64, size: u64) -> Result<u64, StreamError> {
        let id = self.new_id()?;
        // The writer has gone on to the next object, so the last one was declared too large.
        if let Some(last) = self.declared.back_mut()
            && last.range.start < written
            && written < last.range.end
            && !self.last_write_was_cut
        {
            (last.range.end, last.is_ended) = (written, true);
            self.lay_out_from(self.declared.len() - 1);
        }
        self.undeclared_since = None;
        let start = self.declared_end.max(written);
        self.declared_end = start.saturating_add(size).min(MAX_OFFSET);
        let range = start..self.declared_end;
        if !range.is_empty() {
            self.all.push(Object::new(range.clone(), true));
        }
        self.declared.push_back(Declared {
            id,
            range,
            started_at: now,
            is_ended: false,
        });
        Ok(id)
    }

    pub fn new_id(&mut self) -> Result<u64, StreamError> {
        if self.declared.len() >= MAX_DECLARED {
            return Err(StreamError::TooManyObjects);
        }
        self.next_id += 1;
        Ok(self.next_id - 1)
    }

    /// Ends the oldest object that the writer has begun and not ended, or else makes one of all
    /// that follows the last. Objects that were declared after it keep their sizes.
    pub fn end(&mut self, now: Instant, written: u64) -> Result<u64, StreamError> {
        let is_open = |object: &Declared| !object.is_ended && object.range.start <= written;
        let Some(position) = self.declared.iter().position(is_open) else {
            let (id, started_at) = (self.new_id()?, self.undeclared_since.unwrap_or(now));
            self.claim(id, self.declared_end.min(written)..written, started_at);
            return Ok(id);
        };
        let object = &mut self.declared[position];
        (object.range.end, object.is_ended) = (written, true);
        let id = object.id;
        self.lay_out_from(position);
        Ok(id)
    }

    /// Makes an object of the last bytes written. Declarations that reach into them give way.
    pub fn claim(&mut self, id: u64, range: Range<u64>, started_at: Instant) {
        let position = (self.declared).partition_point(|other| other.range.start < range.start);
        if let Some(before) = position.checked_sub(1).map(|last| &mut self.declared[last]) {
            before.range.end = before.range.end.min(range.start);
        }
        let object = Declared {
            id,
            range,
            started_at,
            is_ended: true,
        };
        self.declared.insert(position, object);
        self.lay_out_from(position);
    }

    /// Has the declared objects after `position` follow it without a gap.
    fn lay_out_from(&mut self, position: usize) {
        let mut start = self.declared[position].range.start;
        self.truncate(start);
        for object in self.declared.range_mut(position..) {
            let end = (start + (object.range.end - object.range.start)).min(MAX_OFFSET);
            object.range = start..end;
            self.all
                .extend((start < end).then(|| Object::new(start..end, true)));
            start = end;
        }
        (self.declared_end, self.undeclared_since) = (start, None);
    }

    pub fn on_write(&mut self, now: Instant, range: Range<u64>, was_cut: bool) {
        let first_begun = self
            .declared
            .partition_point(|object| object.range.start < range.start);
        for object in self
            .declared
            .range_mut(first_begun..)
            .take_while(|object| object.range.start < range.end)
            .filter(|object| !object.is_ended)
        {
            object.started_at = now;
        }
        let continues = std::mem::replace(&mut self.last_write_was_cut, was_cut)
            || self.pending().len() >= MAX_UNDECLARED;
        let undeclared = range.start.max(self.declared_end)..range.end;
        if !undeclared.is_empty() {
            self.undeclared_since.get_or_insert(now);
        }
        match self.all[self.first..].last_mut() {
            _ if undeclared.is_empty() => {}
            Some(last) if continues && !last.declared => last.end = undeclared.end,
            _ => self.all.push(Object::new(undeclared, false)),
        }
    }

    /// The stream ends at `written`, whatever was declared.
    pub fn truncate(&mut self, written: u64) {
        while self.all.len() > self.first
            && self.all.pop_if(|object| object.start >= written).is_some()
        {}
        if let Some(last) = self.all.last_mut() {
            last.end = last.end.min(written);
        }
    }

    pub fn on_acked(&mut self, now: Instant, acked: u64, mut report: impl FnMut(ObjectReport)) {
        self.first += self
            .pending()
            .iter()
            .take_while(|object| object.end <= acked)
            .count();
        if 2 * self.first >= self.all.len() {
            self.all.drain(..self.first);
            self.first = 0;
        }
        while let Some(done) = self
            .declared
            .pop_front_if(|object| object.range.end <= acked)
        {
            report(ObjectReport {
                id: done.id,
                size: done.range.end - done.range.start,
                elapsed: now.since(done.started_at),
            });
        }
    }

    pub fn shrink(&mut self) {
        self.all.shrink_to_fit();
        self.declared.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    fn at(ms: u64) -> Instant {
        Instant::ZERO + Duration::from_millis(ms)
    }

    #[test]
    fn declarations_queue_and_the_rest_is_one_object_per_write() {
        let mut objects = Objects::default();
        objects.on_write(at(0), 0..10, false);
        for size in [100, 0, 50] {
            objects.declare(at(1), 10, size).unwrap();
        }
        objects.on_write(at(5), 10..60, false);
        objects.on_write(at(7), 60..200, true);
        objects.on_write(at(8), 200..300, false);
        let expected = [
            (0..10, false),
            (10..110, true),
            (110..160, true),
            (160..300, false),
        ];
        assert_eq!(
            objects.pending(),
            expected.map(|(range, declared)| Object::new(range, declared))
        );

        let mut reports = Vec::new();
        objects.on_acked(at(20), 170, |report| {
            reports.push((report.id, report.size, report.elapsed.as_millis()))
        });
        assert_eq!(reports, [(0, 100, 15), (1, 0, 13), (2, 50, 13)]);
        assert_eq!(objects.pending().len(), 1);
    }

    #[test]
    fn ending_an_object_corrects_its_size_and_keeps_the_next_in_place() {
        let mut objects = Objects::default();
        for size in [100, 50, 70] {
            objects.declare(at(0), 0, size).unwrap();
        }
        // The first grows by a record's overhead, the second is skipped, and the third falls short.
        objects.on_write(at(0), 0..129, false);
        assert_eq!([(); 2].map(|()| objects.end(at(0), 129)), [Ok(0), Ok(1)]);
        objects.on_write(at(1), 129..150, false);
        assert_eq!(objects.end(at(1), 150), Ok(2));
        objects.on_write(at(2), 150..160, false);
        objects.on_write(at(3), 160..170, false);
        assert_eq!(objects.end(at(3), 170), Ok(3));
        let expected = [0..129, 129..150, 150..170].map(|range| Object::new(range, true));
        assert_eq!(objects.pending(), expected);

        let mut reports = Vec::new();
        objects.on_acked(at(9), 170, |r| {
            reports.push((r.size, r.elapsed.as_millis()))
        });
        assert_eq!(reports, [(129, 9), (0, 9), (21, 8), (20, 7)]);
    }

    #[test]
    fn a_size_that_was_too_large_moves_no_later_object() {
        let mut objects = Objects::default();
        for (start, size) in [(0, u64::MAX), (100, 101), (200, 100)] {
            objects.declare(at(0), start, size).unwrap();
            objects.on_write(at(0), start..start + 100, false);
        }
        let expected = [0..100, 100..200, 200..300].map(|range| Object::new(range, true));
        assert_eq!(objects.pending(), expected);

        // A write that the buffer cut short is still under way.
        objects.declare(at(0), 300, 100).unwrap();
        objects.on_write(at(0), 300..310, true);
        objects.declare(at(0), 310, 100).unwrap();
        assert_eq!(objects.pending()[4], Object::new(400..500, true));
    }

    #[test]
    fn a_huge_declaration_ends_with_the_stream_and_is_not_reported() {
        let mut objects = Objects::default();
        objects.declare(at(0), 0, u64::MAX).unwrap();
        objects.declare(at(0), 0, u64::MAX).unwrap();
        objects.on_write(at(0), 0..10, false);
        objects.truncate(10);
        assert_eq!(objects.pending(), [Object::new(0..10, true)]);
        objects.on_acked(at(1), 10, |report| panic!("{report:?}"));
    }
}
