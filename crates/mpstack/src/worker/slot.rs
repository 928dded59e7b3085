//! The tasks that wait on one connection.

use std::task::Waker;

use mpstack_core::ConnectionId;
use tokio::sync::watch;

use crate::Event;
use crate::stream::Subscribers;

/// What a task can wait for. One task at a time can wait for each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    Readable,
    Writable,
    Acknowledged,
    Failed,
}

pub(crate) struct Slot {
    pub(super) id: ConnectionId,
    pub(super) connected: bool,
    pub(crate) closed: bool,
    wakers: [Option<Waker>; 4],
    /// Made on demand, as most connections have no watcher.
    closing: Option<watch::Sender<()>>,
    pub(crate) events: Subscribers,
}

impl Slot {
    pub(super) fn new(id: ConnectionId, connected: bool) -> Self {
        Self {
            id,
            connected,
            closed: false,
            wakers: Default::default(),
            closing: None,
            events: Subscribers::default(),
        }
    }

    /// Returns whether nobody was waiting for that yet.
    pub(super) fn wait(&mut self, wait: Wait, waker: &Waker) -> bool {
        let place = &mut self.wakers[wait as usize];
        let first = place.is_none();
        if !place.as_ref().is_some_and(|old| old.will_wake(waker)) {
            *place = Some(waker.clone());
        }
        first
    }

    /// Returns whether anybody was waiting.
    pub(super) fn wake(&mut self, wait: Wait) -> bool {
        self.wakers[wait as usize].take().map(Waker::wake).is_some()
    }

    /// A channel that closes with the connection. `None` if it has closed.
    pub(crate) fn closing(&mut self) -> Option<watch::Receiver<()>> {
        (!self.closed).then(|| self.closing.get_or_insert_default().subscribe())
    }

    pub(super) fn publish(&mut self, event: Event) {
        self.events.publish(event);
    }

    pub(super) fn close(&mut self) {
        self.closed = true;
        self.events = Subscribers::default();
        self.closing = None;
        self.wakers
            .iter_mut()
            .filter_map(Option::take)
            .for_each(Waker::wake);
    }
}
