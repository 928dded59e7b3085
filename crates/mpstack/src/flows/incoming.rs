//! A connection that an inner end has asked for.

use std::future::poll_fn;
use std::sync::Arc;
use std::{fmt, io};

use mpstack_tun::{Ends, IcmpError, Syn};

use super::Shared;
use crate::Stream;

/// A SYN that waits for its answer, so that its sender can learn the true one.
///
/// Repeats of it are absorbed meanwhile. Dropping it answers nothing, like a silent destination.
pub struct Incoming {
    syn: Syn,
    shared: Arc<Shared>,
}

impl Incoming {
    pub(super) fn new(syn: Syn, shared: Arc<Shared>) -> Self {
        Self { syn, shared }
    }

    /// Who asks, and for whom.
    pub fn ends(&self) -> Ends {
        self.syn.ends
    }

    /// Completes the handshake.
    pub async fn accept(self) -> io::Result<Stream> {
        let (worker, config) = (self.shared.worker(), self.shared.options.config.clone());
        self.shared.inside.admit(self.ends());
        let id = worker.update(|state, now| {
            state.open(|endpoint| {
                let id = endpoint.accept(now, &self.syn.packet, config);
                id.ok_or(io::Error::other("its SYN cannot be answered"))
            })
        })?;
        let mut stream = Stream::new(self.shared.stack.clone(), worker.clone(), id);
        drop(self);
        poll_fn(|cx| stream.poll_connected(cx)).await?;
        Ok(stream)
    }

    /// Answers with a reset, as a closed port does.
    pub fn refuse(self) {
        self.turn_down(self.syn.reset());
    }

    /// Answers with an ICMP error.
    pub fn fail(self, error: IcmpError) {
        self.turn_down(self.syn.error(error));
    }

    fn turn_down(&self, answer: Option<Vec<u8>>) {
        let mut send = || answer.iter().for_each(|packet| self.shared.send(packet));
        self.shared.inside.admit_briefly(self.ends(), &mut send);
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(sorter) = &mut self.shared.worker().lock().sorter {
            sorter.release(self.syn.ends);
        }
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.syn.ends).finish()
    }
}
