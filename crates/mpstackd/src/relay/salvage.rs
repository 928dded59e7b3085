//! After one end of a relay has failed, delivers what had arrived from it.
//!
//! We acknowledged those bytes, so their sender takes them for delivered. It may have closed and
//! forgotten the connection long ago, and then any packet of ours draws a reset.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::timeout;

use super::{
    CHUNK, End,
    pump::{Direction, Failure},
};

/// How long the survivor may take nothing before we ask whether waiting is of use.
const STALL: Duration = Duration::from_secs(10);
/// A survivor that has sent this much since it last took anything is writing, not reading.
const MAX_DISCARDED: usize = 64 * 1024;

struct Salvage<'a> {
    failed: &'a mut dyn End,
    survivor: &'a mut dyn End,
    /// From the failed end to the survivor.
    rest: Direction,
    /// From the survivor, whose bytes have nowhere to go.
    lost: Direction,
    discarded: usize,
}

/// Bytes that came before a clean end are delivered however long that takes, unless the survivor
/// only writes. Those before a reset are given up once the survivor stops taking them, as TCP's own
/// send buffer would be. The survivor is released if it has lost nothing in either direction.
pub async fn salvage(
    failed: &mut dyn End,
    survivor: &mut dyn End,
    rest: Direction,
    lost: Direction,
) {
    let mut salvage = Salvage {
        failed,
        survivor,
        rest,
        lost,
        discarded: 0,
    };
    let (mut acknowledged, mut discarded) = (salvage.survivor.progress().acknowledged, 0);
    while timeout(STALL, poll_fn(|cx| salvage.poll(cx)))
        .await
        .is_err()
    {
        let now = salvage.survivor.progress().acknowledged;
        if now > acknowledged {
            (acknowledged, discarded) = (now, salvage.discarded);
        } else if salvage.discarded - discarded > MAX_DISCARDED || salvage.is_cut() {
            return;
        }
    }
    let is_whole = salvage.discarded == 0 && salvage.failed.progress().is_complete;
    if is_whole && salvage.rest == Direction::Ended && salvage.lost != Direction::Cut {
        salvage.survivor.release();
    }
}

impl Salvage<'_> {
    /// Ready once the survivor has all, or has failed too.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.discard(cx);
        while matches!(self.rest, Direction::Open | Direction::Ending) {
            match self.rest.step(cx, self.failed, self.survivor) {
                Poll::Ready(Err(Failure::Sink(_))) => return Poll::Ready(()),
                Poll::Ready(_) => {}
                Poll::Pending => return self.survivor.poll_failed(cx).map(drop),
            }
        }
        match ready!(self.survivor.poll_flush(cx)) {
            Ok(()) => self.survivor.poll_delivered(cx),
            Err(_) => Poll::Ready(()),
        }
    }

    /// A survivor that is blocked in a write might never come to read.
    fn discard(&mut self, cx: &mut Context<'_>) {
        if self.lost == Direction::Open
            && let Poll::Ready(read) = self.survivor.poll_read(cx, &mut Vec::new(), CHUNK)
        {
            match read {
                Ok(0) => self.lost = Direction::Ended,
                Ok(len) => self.discarded = self.discarded.saturating_add(len),
                Err(_) => self.lost = Direction::Cut,
            }
            cx.waker().wake_by_ref();
        }
    }

    fn is_cut(&mut self) -> bool {
        self.rest == Direction::Cut || (self.rest == Direction::Open && self.failed.was_cut())
    }
}
