//! Which way a client's datagrams leave, as servers come and go.

use std::{collections::HashMap, sync::Arc};

use super::datagram_tunnel::DatagramTunnel;
use crate::{
    config::WhenDown,
    tunnel::{ServerId, Servers},
};

#[derive(Default)]
pub struct Routes {
    /// The servers that keep their flows. One has no datagram tunnel while that is being replaced.
    pub datagram_tunnels: HashMap<ServerId, Option<Arc<DatagramTunnel>>>,
    /// The servers that are not down, the preferred one first.
    answering: Vec<ServerId>,
    /// The preferred one takes no datagrams.
    is_declined: bool,
    pub when_down: WhenDown,
    /// Whether a way in has a use for datagrams: by the settings, or since a SOCKS5 client asked.
    pub is_needed: bool,
    pub is_demanded: bool,
}

pub enum Exit {
    Tunnel(ServerId, Arc<DatagramTunnel>),
    /// A datagram tunnel is about to open.
    Soon,
    /// No server takes it, so `--when-down` decides.
    Down(WhenDown),
}

impl Routes {
    pub fn follow(&mut self, servers: &Servers) {
        let answering = servers.reports.iter().filter(|report| !report.is_down());
        self.answering = answering.map(|report| report.id).collect();
        let offer = servers.active().and_then(|report| report.offer.as_ref());
        self.is_declined = offer.is_some_and(|offer| !offer.takes_datagrams);
    }

    pub fn is_wanted(&self) -> bool {
        self.is_needed || self.is_demanded
    }

    /// For a flow that has been using `server`. It stays there for as long as that keeps its flows,
    /// even through a silence, unless `--when-down` has a better way.
    pub fn exit(&self, server: Option<ServerId>) -> Exit {
        let is_down = self.answering.is_empty();
        let tunnel =
            |id: ServerId| Some(Exit::Tunnel(id, self.datagram_tunnels.get(&id)?.clone()?));
        let kept = server.filter(|id| self.datagram_tunnels.contains_key(id));
        let exit = match kept {
            Some(_) if is_down && self.when_down == WhenDown::Direct => None,
            Some(id) => tunnel(id),
            None => self.answering.iter().copied().find_map(tunnel),
        };
        exit.unwrap_or(match is_down || self.is_declined {
            true => Exit::Down(self.when_down),
            false => Exit::Soon,
        })
    }

    /// How new flows travel, in a word.
    pub fn state(&self) -> &'static str {
        match self.exit(None) {
            Exit::Tunnel(_, datagram_tunnel) if datagram_tunnel.is_on_udp() => "udp",
            Exit::Tunnel(..) => "tcp",
            Exit::Down(WhenDown::Direct) => "direct",
            Exit::Down(WhenDown::Block) if self.is_declined => "declined",
            Exit::Down(WhenDown::Block) | Exit::Soon => "down",
        }
    }
}
