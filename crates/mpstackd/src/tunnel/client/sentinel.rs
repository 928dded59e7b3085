//! The channel on which a client checks on a server, and learns its offer and its view of the links.

use std::{io, sync::Arc, time::Duration};

use mpstack::SubflowStats;
use tokio::time::{Instant, timeout};

use super::dialer::Dialer;
use crate::{
    relay::Link,
    tunnel::{
        Channel, HANDSHAKE_TIMEOUT,
        gauge::{Gauge, active_subflows},
        greeting::Offer,
    },
};

pub struct Sentinel {
    pub channel: Channel,
    /// With the time when it was made. An older server makes none.
    offer: Option<(Offer, Instant)>,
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

impl Sentinel {
    pub async fn dial(dialer: Arc<Dialer>) -> io::Result<Self> {
        let mut channel = dialer.dial_afresh().await?;
        let offer = match channel.is_old() {
            true => timeout(HANDSHAKE_TIMEOUT, channel.ping())
                .await?
                .map(|()| None)?,
            false => Some(timeout(HANDSHAKE_TIMEOUT, channel.ask_for_offer()).await??),
        };
        Ok(Self {
            channel,
            offer: offer.map(|offer| (offer, Instant::now())),
            gauges: Vec::new(),
            told: Vec::new(),
        })
    }

    /// Renews the gauges, and an offer that is older than `offer_life`.
    pub async fn ping(&mut self, offer_life: Duration) -> io::Result<()> {
        let Some(offer) = &mut self.offer else {
            return self.channel.ping().await;
        };
        if offer.1.elapsed() >= offer_life {
            *offer = (self.channel.ask_for_offer().await?, Instant::now());
        }
        self.told = self.metered_subflows();
        let metered = self.told.iter().map(|it| it.client_address_id).collect();
        self.gauges = self.channel.ask_for_gauges(metered).await?;
        Ok(())
    }

    pub fn offer(&self) -> Option<&Offer> {
        self.offer.as_ref().map(|(offer, _)| offer)
    }

    /// Whether a metered link has joined since the last ping.
    pub fn has_news(&self) -> bool {
        let is_told = |new: &SubflowStats| self.told.iter().any(|old| old.local == new.local);
        self.offer.is_some() && !self.metered_subflows().iter().all(is_told)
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
