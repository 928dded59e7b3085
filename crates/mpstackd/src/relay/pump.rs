//! Moves bytes both ways between two ends.

use std::{
    io,
    task::{Context, Poll, ready},
};

use super::End;

/// Steps in each direction before the stack and other connections get their turn.
const STEPS_PER_TURN: usize = 4;

pub enum Side {
    Near,
    Far,
}

/// Which end of a direction failed.
pub enum Failure {
    Source(io::Error),
    Sink(io::Error),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Open,
    /// The source has ended, and the sink has yet to be told.
    Ending,
    Ended,
    /// Reading the source has failed.
    Cut,
}

/// Ready when both directions have ended, or at the first failure. Each end comes with the
/// direction whose source it is.
pub fn poll(
    cx: &mut Context<'_>,
    (near, outbound): (&mut dyn End, &mut Direction),
    (far, inbound): (&mut dyn End, &mut Direction),
) -> Poll<Result<(), (Side, io::Error)>> {
    let blame = |source, sink| {
        move |failure| match failure {
            Failure::Source(error) => (source, error),
            Failure::Sink(error) => (sink, error),
        }
    };
    let (mut sending, mut receiving) = (true, true);
    for _ in 0..STEPS_PER_TURN {
        if sending {
            let step = outbound.step(cx, near, far);
            sending = step.map_err(blame(Side::Near, Side::Far))?.is_ready();
        }
        if receiving {
            let step = inbound.step(cx, far, near);
            receiving = step.map_err(blame(Side::Far, Side::Near))?.is_ready();
        }
        if (*outbound, *inbound) == (Direction::Ended, Direction::Ended) {
            return Poll::Ready(Ok(()));
        }
        if !sending && !receiving {
            if let Poll::Ready(error) = near.poll_failed(cx) {
                return Poll::Ready(Err((Side::Near, error)));
            }
            return far.poll_failed(cx).map(|error| Err((Side::Far, error)));
        }
    }
    cx.waker().wake_by_ref();
    Poll::Pending
}

impl Direction {
    /// Moves one read's worth, or the end. Pending for ever once there is nothing more to move.
    pub fn step(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut dyn End,
        sink: &mut dyn End,
    ) -> Poll<Result<(), Failure>> {
        match self {
            Self::Open => {
                ready!(sink.poll_flush(cx)).map_err(Failure::Sink)?;
                ready!(source.poll_readable(cx)).map_err(|error| self.cut(error))?;
                let room = ready!(sink.poll_room(cx)).map_err(Failure::Sink)?;
                let read = ready!(source.poll_read(cx, sink.queue(), room));
                match read.map_err(|error| self.cut(error))? {
                    0 => *self = Self::Ending,
                    len => source.on_read(len, len >= room, &|| sink.share()),
                }
                sink.poll_flush(cx).map_err(Failure::Sink)
            }
            Self::Ending => {
                ready!(sink.poll_end(cx)).map_err(Failure::Sink)?;
                *self = Self::Ended;
                Poll::Ready(Ok(()))
            }
            Self::Ended | Self::Cut => Poll::Pending,
        }
    }

    fn cut(&mut self, error: io::Error) -> Failure {
        *self = Self::Cut;
        Failure::Source(error)
    }
}
