//! The channel on which a client checks on a server, and learns its offer and its view of the links.

use std::{io, sync::Arc};

use mpstack::SubflowStats;
use tokio::time::{Instant, timeout};

use super::dialer::Dialer;
use crate::{
    relay::Framing,
    tunnel::{
        Channel, HANDSHAKE_TIMEOUT,
        gauge::{Gauge, active_subflows},
        offer::Offer,
    },
};

pub struct ControlChannel {
    pub channel: Channel,
    pub offer: Offer,
    /// The server's latest.
    gauges: Vec<Gauge>,
    /// The metered subflows that the server has been told of.
    told: Vec<SubflowStats>,
}

/// What both ends know of one link.
#[derive(Clone)]
pub struct LinkGauges {
    pub subflow: SubflowStats,
    pub down: Option<Gauge>,
    pub read_at: Instant,
}

impl ControlChannel {
    pub async fn dial(dialer: Arc<Dialer>) -> io::Result<Self> {
        let mut channel = dialer.dial().await?;
        let offer = timeout(HANDSHAKE_TIMEOUT, channel.ask_for_offer()).await??;
        Ok(Self {
            channel,
            offer,
            gauges: Vec::new(),
            told: Vec::new(),
        })
    }

    /// Renews the gauges, and the offer if that has changed.
    pub async fn ping(&mut self) -> io::Result<()> {
        self.told = self.metered_subflows();
        let metered = self
            .told
            .iter()
            .map(|it| (it.client_address_id, it.reserve))
            .collect();
        let gauges = self.channel.ask_for_gauges(metered).await?;
        self.gauges = gauges.links;
        if gauges.has_new_offer {
            self.offer = self.channel.ask_for_offer().await?;
        }
        Ok(())
    }

    /// Waits until a metered link has joined that the server does not know to be metered.
    pub async fn metered_link_joined(&self) {
        let mut events = self.channel.stream().control().events();
        let is_told = |new: &SubflowStats| {
            self.told
                .iter()
                .any(|old| (old.local, old.reserve) == (new.local, new.reserve))
        };
        while self.metered_subflows().iter().all(is_told) {
            if events.next().await.is_none() {
                return;
            }
        }
    }

    pub fn links(&self) -> Vec<LinkGauges> {
        let link = |subflow: SubflowStats| LinkGauges {
            down: self
                .gauges
                .iter()
                .find(|down| down.address_id == subflow.client_address_id)
                .copied(),
            subflow,
            read_at: Instant::now(),
        };
        active_subflows(self.channel.stream())
            .into_iter()
            .map(link)
            .collect()
    }

    fn metered_subflows(&self) -> Vec<SubflowStats> {
        let mut subflows = active_subflows(self.channel.stream());
        subflows.retain(|subflow| subflow.metered);
        subflows
    }
}
