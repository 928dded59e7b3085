//! Round robin, the simplest way to use every path.

use crate::model::{MAX_RUNS, keep_tags, starved};
use crate::{Backlog, Scheduler, View};

/// Gives the paths one segment each in turn, passing over those whose window is full.
#[derive(Clone, Debug)]
pub struct RoundRobin {
    segments_per_turn: u64,
    turn: usize,
}

impl Default for RoundRobin {
    fn default() -> Self {
        Self {
            segments_per_turn: 1,
            turn: 0,
        }
    }
}

impl RoundRobin {
    /// The segments that a path gets in one turn, at least one. The default is one.
    #[must_use]
    pub fn segments_per_turn(mut self, segments: u32) -> Self {
        self.segments_per_turn = segments.max(1).into();
        self
    }
}

impl Scheduler for RoundRobin {
    fn name(&self) -> &str {
        "roundrobin"
    }

    fn queues_ahead(&self) -> bool {
        true
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        keep_tags(view, backlog);
        while backlog.untagged() > 0 && backlog.runs() < MAX_RUNS {
            let turn = self.turn.min(view.paths.len());
            let mut order = (turn..view.paths.len()).chain(0..turn);
            let Some(index) = order.find(|&index| starved(&view.paths[index], backlog)) else {
                break;
            };
            let path = &view.paths[index];
            let room = path.sendable() - backlog.tagged(path.id);
            backlog.tag(
                path.id,
                room.min(self.segments_per_turn.saturating_mul(path.segment())),
            );
            self.turn = index + 1;
        }
    }
}
