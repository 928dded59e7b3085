//! The tasks that wait on a datagram session.

use std::task::Waker;

use mpstack_core::datagram::Session;
use tokio::sync::watch;

/// Dropping it wakes them all.
#[derive(Default)]
pub(crate) struct Waiters {
    reader: Option<Waker>,
    /// Those that wait for room, each with its flow.
    writers: Vec<(u32, Waker)>,
    usable: watch::Sender<bool>,
}

impl Waiters {
    /// Follows whether the session is usable.
    pub(crate) fn usable(&self) -> watch::Receiver<bool> {
        self.usable.subscribe()
    }

    pub(crate) fn await_datagram(&mut self, reader: &Waker) {
        self.reader = Some(reader.clone());
    }

    pub(crate) fn await_room(&mut self, flow: u32, writer: &Waker) {
        (self.writers).retain(|(id, old)| *id != flow || !old.will_wake(writer));
        self.writers.push((flow, writer.clone()));
    }

    /// Wakes those that `session` can now serve.
    pub(super) fn wake(&mut self, session: &Session) {
        let usable = session.is_usable();
        (self.usable).send_if_modified(|old| std::mem::replace(old, usable) != usable);
        let reader = self.reader.take_if(|_| session.is_readable());
        reader.into_iter().for_each(Waker::wake);
        let writers = (self.writers).extract_if(.., |(flow, _)| session.has_room(*flow));
        writers.for_each(|(_, writer)| writer.wake());
    }
}

impl Drop for Waiters {
    fn drop(&mut self) {
        self.usable.send_replace(false);
        self.reader.take().into_iter().for_each(Waker::wake);
        self.writers.drain(..).for_each(|(_, writer)| writer.wake());
    }
}
