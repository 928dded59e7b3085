//! The queues between a connection and the readers of its events.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::{Event, lock};

/// `send_frame` waits for a reader that has this many events unread.
const HIGH_WATER: usize = 4096;
/// Above [`HIGH_WATER`] this leaves room for every frame and object that can be outstanding.
const CAPACITY: usize = 16_384;
/// A reader that leaves events unread for this long holds no sender back.
const ABANDONED_AFTER: Duration = Duration::from_secs(1);

/// The [`Event`]s of one connection.
///
/// A reader that keeps reading misses none, because
/// [`send_frame`](crate::Stream::send_frame) waits while it is 4,096 behind. One that has not read
/// for a second is not waited for: it keeps the last 16,384, after an [`Event::Missed`].
#[derive(Debug)]
pub struct Events(Arc<Mutex<Queue>>);

#[derive(Debug)]
struct Queue {
    events: VecDeque<Event>,
    missed: u64,
    is_closed: bool,
    /// The last read, or the arrival of an event in an empty queue.
    progress_at: Instant,
    reader: Option<Waker>,
    sender: Option<Waker>,
}

/// A connection's end of its readers' queues. Dropping it ends them.
#[derive(Default)]
pub(crate) struct Subscribers {
    queues: Vec<Arc<Mutex<Queue>>>,
    abandonment: Option<Pin<Box<Sleep>>>,
}

fn wake(waker: &mut Option<Waker>) {
    waker.take().into_iter().for_each(Waker::wake);
}

impl Events {
    fn new(is_closed: bool) -> Self {
        Self(Arc::new(Mutex::new(Queue {
            events: VecDeque::new(),
            missed: 0,
            is_closed,
            progress_at: Instant::now(),
            reader: None,
            sender: None,
        })))
    }

    /// Those of a connection that is over.
    pub(super) fn ended() -> Self {
        Self::new(true)
    }

    /// Returns the next event, or `None` once the connection is over. Cancel-safe.
    pub async fn next(&mut self) -> Option<Event> {
        poll_fn(|cx| lock(&self.0).poll_next(cx)).await
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        lock(&self.0).close();
    }
}

impl Queue {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.progress_at = Instant::now();
        if self.missed > 0 {
            return Poll::Ready(Some(Event::Missed(std::mem::take(&mut self.missed))));
        }
        let event = self.events.pop_front();
        if self.events.len() < HIGH_WATER {
            wake(&mut self.sender);
        }
        if event.is_none() && !self.is_closed {
            self.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(event)
    }

    fn push(&mut self, event: Event) {
        if self.events.is_empty() {
            self.progress_at = Instant::now();
        } else if self.events.len() == CAPACITY {
            self.events.pop_front();
            self.missed += 1;
        }
        self.events.push_back(event);
        wake(&mut self.reader);
    }

    fn close(&mut self) {
        self.is_closed = true;
        wake(&mut self.reader);
        wake(&mut self.sender);
    }
}

impl Subscribers {
    pub(super) fn subscribe(&mut self) -> Events {
        self.queues.retain(|queue| !lock(queue).is_closed);
        let events = Events::new(false);
        self.queues.push(events.0.clone());
        events
    }

    pub(crate) fn publish(&mut self, event: Event) {
        self.queues.retain(|queue| {
            let mut queue = lock(queue);
            queue.push(event);
            !queue.is_closed
        });
    }

    /// Ready when every reader has room for another frame's outcome, or has stopped reading.
    pub(super) fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        for queue in &self.queues {
            let mut queue = lock(queue);
            let abandoned_at = queue.progress_at + ABANDONED_AFTER;
            if queue.events.len() >= HIGH_WATER && !queue.is_closed && Instant::now() < abandoned_at
            {
                queue.sender = Some(cx.waker().clone());
                let timer = self.abandonment.insert(Box::pin(sleep_until(abandoned_at)));
                ready!(timer.as_mut().poll(cx));
            }
        }
        Poll::Ready(())
    }
}

impl Drop for Subscribers {
    fn drop(&mut self) {
        self.queues.iter().for_each(|queue| lock(queue).close());
    }
}
