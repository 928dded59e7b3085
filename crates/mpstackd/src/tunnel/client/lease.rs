//! A channel that is lent to one flow.

use std::sync::Arc;

use super::{pool::Pool, remote::Remote};
use crate::{
    relay::{End, Flow},
    shared::Shared,
    tunnel::Channel,
};

/// A flow on a channel, which returns to its pool if the flow is [recycled](Self::recycle).
pub struct Lease {
    flow: Box<Flow<Channel>>,
    pool: Arc<Pool>,
}

impl Lease {
    pub(super) fn new(channel: Channel, remote: &Remote, shared: &Shared) -> Self {
        Self {
            flow: Flow::new(channel, &shared.tally).into(),
            pool: remote.pool.clone(),
        }
    }

    pub fn end(&mut self) -> &mut (dyn End + 'static) {
        &mut *self.flow
    }

    /// For a flow whose two directions have both ended cleanly.
    pub fn recycle(self) {
        self.pool.recycle(self.flow.into_framing());
    }
}
