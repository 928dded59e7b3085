//! A channel that is lent to one flow.

use std::sync::Arc;

use super::{pool::Pool, remote::Remote};
use crate::{
    devices::Devices,
    fair::Device,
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

    pub fn used_by(mut self, devices: &Arc<Devices>, device: Device) -> Self {
        self.flow.use_for(devices, device);
        self
    }

    /// Waits until there is something to read, be it only an end.
    pub async fn has_spoken(&mut self) {
        self.flow.framing().readable().await;
    }

    pub fn end(&mut self) -> &mut (dyn End + 'static) {
        &mut *self.flow
    }

    /// For a flow whose two directions have both ended cleanly.
    pub fn recycle(self) {
        self.pool.recycle(self.flow.into_framing());
    }
}
