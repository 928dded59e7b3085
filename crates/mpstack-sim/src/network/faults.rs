//! Changing the network while it runs.

use rand::Rng;

use super::{HostId, Middlebox, Network, Node, Side, address, instant};
use crate::{Link, LinkConfig};

impl Network {
    /// Turns a path into a silent black hole, both ways. The client's interface stays up.
    pub fn cut(&mut self, path: usize) {
        self.observers
            .log(self.now, format_args!("path {path} is cut"));
        self.routes[path].links.iter_mut().for_each(Link::cut);
    }

    /// Turns one direction of a path into a silent black hole.
    pub fn cut_towards(&mut self, path: usize, side: Side) {
        self.observers.log(
            self.now,
            format_args!("path {path} is cut towards the {side:?}"),
        );
        self.routes[path].links[side as usize].cut();
    }

    /// Ends a cut.
    pub fn mend(&mut self, path: usize) {
        self.observers
            .log(self.now, format_args!("path {path} is mended"));
        self.routes[path].links.iter_mut().for_each(Link::mend);
    }

    /// Changes both links of a path: `net.change_links(0, |link| link.rate(5.0))`.
    pub fn change_links(&mut self, path: usize, change: impl Fn(LinkConfig) -> LinkConfig) {
        for link in &mut self.routes[path].links {
            link.reconfigure(self.now, &change);
        }
    }

    /// Changes the link of a path towards one side.
    pub fn change_link_to(
        &mut self,
        path: usize,
        side: Side,
        change: impl FnOnce(LinkConfig) -> LinkConfig,
    ) {
        self.routes[path].links[side as usize].reconfigure(self.now, change);
    }

    /// Takes the client's interface down or up. Unlike a cut, the client is told at once.
    pub fn set_interface_up(&mut self, path: usize, up: bool) {
        self.observers
            .log(self.now, format_args!("interface {path} up: {up}"));
        let (now, route) = (instant(self.now), &mut self.routes[path]);
        let client = self.hosts[Side::Client as usize].endpoint();
        route.is_up = up;
        match up {
            true => client.add_address(now, route.local_address_of(0)),
            false => client.remove_address(now, route.client_ip),
        }
        self.announce_uplinks();
    }

    /// Gives the client a new address on a path, as DHCP might. The old one stops working.
    pub fn change_address(&mut self, path: usize) {
        let was_up = self.routes[path].is_up;
        self.set_interface_up(path, false);
        let route = &mut self.routes[path];
        route.address_changes = route.address_changes.wrapping_add(1);
        route.client_ip = address::client(self.settings.ipv6, path, route.address_changes);
        self.forget_nat_flows(path);
        self.set_interface_up(path, was_up);
    }

    /// Makes a path a backup, or a regular path again.
    pub fn set_backup(&mut self, path: usize, backup: bool) {
        self.routes[path].settings.backup = backup;
        self.set_interface_up(path, self.routes[path].is_up);
    }

    /// Empties the table of a path's NAT, if it has one. Flows that go on get new ports.
    pub fn forget_nat_flows(&mut self, path: usize) {
        if let Some(nat) = &mut self.routes[path].nat {
            self.observers
                .log(self.now, format_args!("NAT {path} forgets its flows"));
            nat.forget();
        }
    }

    /// Sets the MTU in the middle of a path, unknown to both hosts. Larger packets are dropped,
    /// with or without an ICMP error to their sender.
    pub fn set_path_mtu(&mut self, path: usize, mtu: u16, icmp: bool) {
        self.observers
            .log(self.now, format_args!("path {path} has MTU {mtu}"));
        let route = &mut self.routes[path];
        (route.mtu, route.sends_icmp) = (mtu, icmp);
    }

    /// Puts a middlebox on a path, in place of any that is there.
    pub fn set_middlebox(&mut self, path: usize, middlebox: impl Middlebox + 'static) {
        self.observers.log(
            self.now,
            format_args!(
                "path {path} gets {}",
                std::any::type_name_of_val(&middlebox)
            ),
        );
        self.routes[path].middlebox = Some(Box::new(middlebox));
    }

    /// Takes away a path's middlebox.
    pub fn remove_middlebox(&mut self, path: usize) {
        self.observers
            .log(self.now, format_args!("path {path} loses its middlebox"));
        self.routes[path].middlebox = None;
    }

    /// Kills a host's stack without a word to its peer, and starts a new one. Its sockets stay
    /// as they were and see nothing more.
    pub fn restart(&mut self, side: Side) {
        self.observers
            .log(self.now, format_args!("the {side:?} restarts"));
        let config = self.settings.endpoints[side as usize].clone();
        self.hosts[side as usize] = Node::new(config, self.rng.random());
        for ends in self.connections.values_mut() {
            let application = &mut ends[side as usize];
            if application.socket.host() == HostId::first(side) {
                application.id = None;
            }
        }
        self.boot(side);
    }
}
