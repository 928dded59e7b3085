//! The backlog against a model that keeps one entry per byte.

use std::collections::VecDeque;
use std::ops::Range;

use mpstack_sched::{Backlog, Instant};
use proptest::prelude::*;

use crate::frozen::id;

const PATHS: usize = 3;

#[derive(Default)]
struct Model {
    written: u64,
    /// The unsent offsets, and the tag at each position among them.
    offsets: Vec<u64>,
    tags: Vec<Option<usize>>,
    alignment: usize,
    duplicates: [VecDeque<u64>; PATHS],
}

impl Model {
    fn tag_at(&mut self, path: usize, skip: u64, bytes: u64) -> u64 {
        let free = self
            .tags
            .iter_mut()
            .skip(skip as usize)
            .filter(|tag| tag.is_none());
        free.take(bytes as usize)
            .map(|tag| *tag = Some(path))
            .count() as u64
    }

    /// Removes consecutive offsets from position `from` on, and as many tags from `tags_from` on.
    fn take(
        &mut self,
        from: usize,
        tags_from: usize,
        max: u64,
        window_end: u64,
    ) -> Option<Range<u64>> {
        let start = *self.offsets.get(from)?;
        let wanted = start..(start + max).min(window_end);
        let len = self.offsets[from..]
            .iter()
            .zip(wanted)
            .take_while(|(a, b)| *a == b)
            .count();
        self.offsets.drain(from..from + len);
        self.tags.drain(tags_from..tags_from + len);
        (len > 0).then(|| start..start + len as u64)
    }

    fn pull(
        &mut self,
        path: usize,
        max: u64,
        acked: u64,
        window_end: u64,
    ) -> Option<(Range<u64>, bool)> {
        let copies = &mut self.duplicates[path];
        while copies.pop_front_if(|offset| *offset < acked).is_some() {}
        if let Some(&start) = copies.front() {
            let mut end = start;
            let limit = (start + max).min(window_end);
            while end < limit && copies.pop_front_if(|offset| *offset == end).is_some() {
                end += 1;
            }
            if end > start {
                return Some((start..end, true));
            }
        }
        let rank = self.tags.iter().position(|&tag| tag == Some(path))?;
        let run = self.tags[rank..]
            .iter()
            .take_while(|&&tag| tag == Some(path))
            .count() as u64;
        let adjacent = self.offsets[..=rank]
            .windows(2)
            .rev()
            .take_while(|w| w[0] + 1 == w[1]);
        let from = rank - adjacent.count() % self.alignment.max(1);
        let range = self.take(from, rank, max.min(run), window_end)?;
        Some((range, false))
    }

    fn tagged(&self, tag: Option<usize>) -> u64 {
        self.tags.iter().filter(|&&other| other == tag).count() as u64
    }
}

#[derive(Clone, Debug)]
enum Step {
    Push(u64),
    Tag {
        path: usize,
        skip: u64,
        bytes: u64,
    },
    Pull {
        path: usize,
        max: u64,
        acked: u64,
        window: u64,
    },
    PullFirst {
        max: u64,
        window: u64,
    },
    Duplicate {
        path: usize,
        start: u64,
        len: u64,
    },
    UntagAll {
        alignment: usize,
    },
    UntagPath(usize),
}

fn any_step() -> impl Strategy<Value = Step> {
    let path = || 0..PATHS;
    let window = || prop_oneof![4 => Just(1 << 20), 1 => 0..60u64];
    prop_oneof![
        3 => (0..60u64).prop_map(Step::Push),
        6 => (path(), prop_oneof![Just(0), 0..150u64], 0..20u64)
            .prop_map(|(path, skip, bytes)| Step::Tag { path, skip, bytes }),
        12 => (path(), 0..12u64, 0..40u64, window())
            .prop_map(|(path, max, acked, window)| Step::Pull { path, max, acked, window }),
        1 => (0..30u64, window()).prop_map(|(max, window)| Step::PullFirst { max, window }),
        1 => (path(), 0..200u64, 0..30u64)
            .prop_map(|(path, start, len)| Step::Duplicate { path, start, len }),
        1 => (1..6usize).prop_map(|alignment| Step::UntagAll { alignment }),
        1 => path().prop_map(Step::UntagPath),
    ]
}

fn apply(step: Step, backlog: &mut Backlog, model: &mut Model) {
    let first = backlog.first_unsent();
    match step {
        Step::Push(bytes) => {
            backlog.push(bytes);
            model.offsets.extend(model.written..model.written + bytes);
            model.tags.resize(model.offsets.len(), None);
            model.written += bytes;
        }
        Step::Tag { path, skip, bytes } => {
            assert_eq!(
                backlog.tag_at(id(path), skip, bytes),
                model.tag_at(path, skip, bytes)
            );
        }
        Step::Pull {
            path,
            max,
            acked,
            window,
        } => assert_eq!(
            backlog
                .pull(id(path), max, acked, first + window)
                .map(|pulled| (pulled.range, pulled.duplicate)),
            model.pull(path, max, acked, first + window)
        ),
        Step::PullFirst { max, window } => {
            let end = first + window;
            assert_eq!(backlog.pull_first(max, end), model.take(0, 0, max, end));
        }
        Step::Duplicate { path, start, len } => {
            backlog.duplicate(id(path), start..start + len);
            let sent =
                (start..model.written.min(start + len)).filter(|o| !model.offsets.contains(o));
            model.duplicates[path].extend(sent);
        }
        Step::UntagAll { alignment } => {
            backlog.untag_all();
            backlog.align(alignment as u64);
            model.tags.fill(None);
            model.alignment = alignment;
        }
        Step::UntagPath(path) => {
            backlog.untag_path(id(path));
            model
                .tags
                .iter_mut()
                .for_each(|tag| *tag = tag.filter(|&other| other != path));
            model.duplicates[path].clear();
        }
    }
}

proptest! {
    #[test]
    fn agrees_with_the_model(steps in prop::collection::vec((any_step(), 0..300u64), 0..250)) {
        let (mut backlog, mut model) = (Backlog::new(), Model::default());
        for (step, probe) in steps {
            apply(step, &mut backlog, &mut model);

            let offsets = &model.offsets;
            let sent_end = (0..model.written).rfind(|offset| offsets.binary_search(offset).is_err());
            prop_assert_eq!(backlog.sent_end(), sent_end.map_or(0, |last| last + 1));
            prop_assert_eq!(backlog.unsent(), offsets.len() as u64);
            prop_assert_eq!(backlog.first_unsent(), *offsets.first().unwrap_or(&model.written));
            prop_assert_eq!(backlog.untagged(), model.tagged(None));
            for path in 0..PATHS {
                prop_assert_eq!(backlog.tagged(id(path)), model.tagged(Some(path)));
                prop_assert_eq!(backlog.duplicates_waiting(id(path)), model.duplicates[path].len() as u64);
                prop_assert_eq!(backlog.offset_after(probe, id(path)), offsets.get(probe as usize).copied());
                let below = offsets.partition_point(|&offset| offset < probe) as u64;
                prop_assert_eq!(backlog.unsent_below(probe, id(path)), below);
            }
        }
    }
}

#[test]
fn scattered_pulls_and_duplicates_take_bounded_memory() {
    let mut backlog = Backlog::new();
    backlog.push(1 << 30);
    let memory = allocation_counter::measure(|| {
        for skip in 1..200_000 {
            backlog.untag_all();
            backlog.tag_at(id(1), skip, 1);
            assert!(backlog.pull(id(1), 1, 0, u64::MAX).is_some());
        }
        for _ in 0..200_000 {
            backlog.duplicate(id(0), 1..2);
        }
    });
    assert!(memory.bytes_max < 1 << 20, "{memory:?}");
    assert_eq!(backlog.duplicates_waiting(id(0)), 64);
}

#[test]
fn requests_are_handed_over_once() {
    let mut backlog = Backlog::new();
    backlog.penalise(id(7));
    backlog.reset_rtt(id(2));
    for nanos in [30, 10, 20] {
        backlog.wake_at(Instant::from_nanos(nanos));
    }
    let requests = backlog.take_requests();
    assert!(requests.penalised(id(7)) && !requests.penalised(id(2)));
    assert!(requests.rtt_reset(id(2)) && !requests.rtt_reset(id(7)));
    assert_eq!(requests.wake_at, Some(Instant::from_nanos(10)));
    assert_eq!(backlog.take_requests(), Default::default());
}
