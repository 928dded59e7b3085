//! Opportunistic retransmission and penalisation (Raiciu et al., NSDI 2012), with the thresholds
//! of the Linux MPTCP scheduler that the papers measured against.
//!
//! When the connection's window is full, the path that holds its oldest byte keeps all the others
//! idle. A nearer path then sends that byte again, and the holder's congestion window is halved.

use crate::{Backlog, Flight, Instant, MAX_PATHS, Path, View};

/// A holder with at most this many segments of window is assumed to be in trouble.
const SMALL_WINDOW: u64 = 4;

/// A copy is worth sending if the holder's round trip is more than this many times as long.
const RTT_RATIO: u64 = 4;

/// Resends what blocks the connection's window on a nearer path, and can halve its holder's window.
#[derive(Clone, Debug, Default)]
pub struct Unblocker {
    /// Everything below has been sent again once, or acknowledged.
    resent_end: u64,
    next_penalty: [Instant; MAX_PATHS],
}

/// An idle path, and the transmission on another path that it waits for.
#[derive(Debug)]
#[non_exhaustive]
pub struct Blocking<'a> {
    /// The nearest path with room.
    pub idle: &'a Path,
    /// The path that carries `oldest`.
    pub holder: &'a Path,
    /// The transmission of the first unacknowledged byte.
    pub oldest: &'a Flight,
}

impl Unblocker {
    /// Finds out whether the peer's window or the send buffer keeps a path with room idle.
    #[inline]
    pub fn blocking<'a>(view: &'a View<'_>, backlog: &Backlog) -> Option<Blocking<'a>> {
        let limit = if backlog.unsent() > 0 {
            view.window_end
        } else {
            view.buffer_end
        };
        // A transport does not fill the last few bytes of a window with a short segment.
        let space = limit.saturating_sub(backlog.first_unsent());
        let wanted = if backlog.unsent() > 0 {
            backlog.unsent()
        } else {
            u64::MAX
        };
        if space >= view.paths.first()?.segment().min(wanted) {
            return None;
        }
        let oldest = view.oldest.as_ref()?;
        let mut idle: Option<&Path> = None;
        for path in view.paths {
            if path.id != oldest.path
                && path.can_send()
                && idle.is_none_or(|idle| path.srtt < idle.srtt)
            {
                idle = Some(path);
            }
        }
        Some(Blocking {
            idle: idle?,
            holder: view.path(oldest.path)?,
            oldest,
        })
    }

    /// Applies both mechanisms, or retransmission alone.
    #[inline]
    pub fn run(&mut self, view: &View<'_>, backlog: &mut Backlog, penalise: bool) {
        let Some(blocking) = Self::blocking(view, backlog) else {
            return;
        };
        let Blocking { idle, holder, .. } = blocking;

        let next_penalty = &mut self.next_penalty[holder.id.index()];
        if penalise && idle.srtt < holder.srtt && !holder.in_recovery && view.now >= *next_penalty {
            *next_penalty = view.now + holder.srtt;
            backlog.penalise(holder.id);
        }
        if holder.window_segments() <= SMALL_WINDOW
            || holder.rtt() > idle.rtt().saturating_mul(RTT_RATIO)
        {
            self.resend(view, backlog, &blocking);
        }
    }

    /// Sends the oldest transmission again on the idle path, once.
    pub fn resend(&mut self, view: &View<'_>, backlog: &mut Backlog, blocking: &Blocking<'_>) {
        let Blocking { idle, oldest, .. } = blocking;
        if view.acked < self.resent_end {
            return;
        }
        self.resent_end = oldest
            .range
            .end
            .min(view.acked.saturating_add(idle.sendable()));
        backlog.duplicate(idle.id, view.acked..self.resent_end);
    }
}
