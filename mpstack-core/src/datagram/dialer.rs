//! Which of the client's links has which slot, and by which pair of addresses it tries the server.

use std::net::SocketAddr;

use super::wire::SLOTS;
use super::{Route, Uplink};

/// A slot's link, and the server's address that it sends to.
pub(super) type Choice = (Uplink, Route);

pub(super) struct Dialer {
    server: Vec<SocketAddr>,
    uplinks: Vec<Uplink>,
    slots: [Option<Choice>; SLOTS],
}

impl Dialer {
    pub fn new(server: &[SocketAddr]) -> Self {
        Self {
            server: server.to_vec(),
            uplinks: Vec::new(),
            slots: [None; SLOTS],
        }
    }

    pub fn choice(&self, slot: usize) -> Option<Choice> {
        self.slots[slot]
    }

    /// A link's ways to the server, in the order of the server's addresses.
    fn choices(&self, link: u32) -> impl Iterator<Item = Choice> {
        self.server.iter().flat_map(move |&remote| {
            let fits = move |uplink: &&Uplink| {
                uplink.link == link && uplink.ip.is_ipv4() == remote.is_ipv4()
            };
            let uplinks = self.uplinks.iter().filter(fits);
            uplinks.map(move |&uplink| (uplink, Route::new(uplink.ip, remote)))
        })
    }

    pub fn set_uplinks(&mut self, uplinks: &[Uplink]) {
        self.uplinks = uplinks.to_vec();
        self.slots = self.slots.map(|choice| {
            let (uplink, route) = choice?;
            let same = self.choices(uplink.link).find(|choice| choice.1 == route);
            same.or_else(|| self.choices(uplink.link).next())
        });
        for &Uplink { link, .. } in uplinks {
            let has_slot = self.slots.iter().flatten().any(|old| old.0.link == link);
            if let Some(free) = self.slots.iter().position(Option::is_none)
                && !has_slot
            {
                let first = self.choices(link).next();
                self.slots[free] = first;
            }
        }
    }

    /// Moves a slot whose route gets no answer on to its link's next. Returns that, if it differs.
    pub fn advance(&mut self, slot: usize) -> Option<Choice> {
        let current = self.slots[slot]?;
        let choices = || self.choices(current.0.link);
        let next = choices().skip_while(|&choice| choice != current).nth(1);
        let next = next.or_else(|| choices().next());
        self.slots[slot] = next;
        next.filter(|&next| next != current)
    }
}
