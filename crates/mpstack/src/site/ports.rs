//! The host's ports that listeners, and the subflows that join their connections, arrive at.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use mpstack_tun::udp;

use super::{Backend, Site};
use crate::worker::{AcceptQueue, Carriage, Listening};
use crate::{Options, lock};

/// A port of the host. It outlives its listeners until their connections have ended, because those
/// may still gain subflows.
pub(super) struct Binding {
    public: SocketAddr,
    private: Vec<IpAddr>,
    /// The one of those that is a UDP port beside the TUN carrier.
    twin: Option<IpAddr>,
    users: Vec<Arc<AcceptQueue>>,
}

impl Binding {
    fn is_used(&self) -> bool {
        self.users.iter().any(|queue| !queue.is_closed())
    }

    fn covers(&self, address: SocketAddr) -> bool {
        let ip = self.public.ip();
        let wildcard = ip.is_unspecified() && (ip.is_ipv6() || address.is_ipv4());
        self.public.port() == address.port() && (ip == address.ip() || wildcard)
    }
}

impl Site {
    pub(crate) fn listen(
        &mut self,
        address: SocketAddr,
        options: &Options,
    ) -> io::Result<Listening> {
        self.release_ports()?;
        let queue = Arc::new(AcceptQueue::default());
        let idle = |binding: &Binding| binding.public == address && !binding.is_used();
        let index = self
            .bindings
            .iter()
            .position(idle)
            .map_or_else(|| self.bind(address), Ok)?;
        if options.udp_fallback
            && let Err(error) = self.add_twin(index)
        {
            tracing::warn!("UDP: {error}; a client's link that strips MPTCP cannot be used");
        }
        let Binding {
            public,
            private,
            users,
            ..
        } = &mut self.bindings[index];
        users.push(queue.clone());
        let inner = private
            .iter()
            .map(|&ip| SocketAddr::new(ip, public.port()))
            .collect();
        let listening = Listening {
            public: *public,
            inner,
            queue,
            workers: self.workers.clone(),
        };

        let started = self.bind_announced(&listening).and_then(|()| {
            let Listening { inner, queue, .. } = &listening;
            self.workers.iter().try_for_each(|worker| {
                inner
                    .iter()
                    .try_for_each(|&address| worker.lock().listen(address, options, queue))
            })
        });
        if let Err(error) = started {
            listening.stop();
            self.release_ports().ok();
            return Err(error);
        }
        Ok(listening)
    }

    /// Has the binding take the UDP carrier too.
    fn add_twin(&mut self, index: usize) -> io::Result<()> {
        let Binding {
            public,
            private,
            twin,
            ..
        } = &mut self.bindings[index];
        if self.backend != Backend::Tun || twin.is_some() {
            return Ok(());
        }
        let (public, plan) = (*public, self.plan);
        let socket = self.workers[0].update(|state, _| {
            let is_taken = |ip| state.datagrams.has_socket(udp::twin(ip));
            let port = udp::BoundSocket::listen(public, plan, is_taken)?.at_twin();
            let socket = port.private_address();
            state
                .datagrams
                .add_socket(port, private.clone())
                .map(|()| socket)
        })?;
        private.push(*twin.insert(socket));
        self.add_fixed_source(socket, public.ip(), self.listener_mtu(), Carriage::Twin);
        Ok(())
    }

    /// Whether the listener at this address has its UDP port open already.
    pub(super) fn has_twin(&self, public: SocketAddr) -> bool {
        (self.bindings.iter()).any(|binding| binding.public == public && binding.twin.is_some())
    }

    fn listener_mtu(&self) -> u16 {
        let host = (self.platform.read_host)();
        host.unwrap_or_default().listener_mtu()
    }

    /// Nothing listens behind these ports, so they take joins and refuse new connections.
    fn bind_announced(&mut self, listening: &Listening) -> io::Result<()> {
        if self.backend == Backend::Memory || listening.public.ip().is_loopback() {
            return Ok(());
        }
        for mut address in self.announced.clone() {
            if address.port() == 0 {
                address.set_port(listening.public.port());
            }
            if !lock(&self.view).own_addresses.contains(&address.ip()) {
                // It is translated before it reaches this host, to an address that we cannot know.
                address.set_ip(match listening.public.ip() {
                    ip if ip.is_ipv4() == address.is_ipv4() => ip,
                    _ if address.is_ipv4() => Ipv4Addr::UNSPECIFIED.into(),
                    _ => Ipv6Addr::UNSPECIFIED.into(),
                });
            }
            let existing = self
                .bindings
                .iter()
                .position(|binding| binding.covers(address));
            let index = existing.map_or_else(|| self.bind(address), Ok)?;
            self.bindings[index].users.push(listening.queue.clone());
        }
        Ok(())
    }

    /// Returns the index of the new binding.
    fn bind(&mut self, address: SocketAddr) -> io::Result<usize> {
        let (public, private) = match self.backend {
            Backend::Memory => self.bind_in_memory(address)?,
            Backend::Tun => self.changes.expose(address, &self.workers)?,
            Backend::Udp => {
                let taken = |ip| {
                    self.bindings
                        .iter()
                        .any(|binding| binding.private.contains(&ip))
                };
                let port = udp::BoundSocket::listen(address, self.plan, taken)?;
                let bound = (port.local_addr(), vec![port.private_address()]);
                self.add_port(Ok(port))?;
                bound
            }
        };
        if self.backend != Backend::Memory {
            let mtu = self.listener_mtu();
            private
                .iter()
                .for_each(|&ip| self.add_fixed_source(ip, public.ip(), mtu, Carriage::Native));
        }
        self.bindings.push(Binding {
            public,
            private,
            twin: None,
            users: Vec::new(),
        });
        Ok(self.bindings.len() - 1)
    }

    fn bind_in_memory(&self, address: SocketAddr) -> io::Result<(SocketAddr, Vec<IpAddr>)> {
        let failed = |kind: io::ErrorKind| {
            io::Error::new(kind, format!("cannot listen on {address}: {kind}"))
        };
        // Port 0 picks from the dynamic range (RFC 6335 6).
        let ports = match address.port() {
            0 => 49_152..=u16::MAX,
            port => port..=port,
        };
        let own = lock(&self.view).own_addresses.clone();
        for port in ports {
            let public = SocketAddr::new(address.ip(), port);
            let new = Binding {
                public,
                private: Vec::new(),
                twin: None,
                users: Vec::new(),
            };
            let private: Vec<_> = own
                .iter()
                .copied()
                .filter(|&ip| new.covers((ip, port).into()))
                .collect();
            if private.is_empty() {
                return Err(failed(io::ErrorKind::AddrNotAvailable));
            }
            if !self
                .bindings
                .iter()
                .any(|old| old.covers(public) || new.covers(old.public))
            {
                return Ok((public, private));
            }
        }
        Err(failed(io::ErrorKind::AddrInUse))
    }

    /// Releases the ports that have neither a listener nor a subflow. Returns whether any port
    /// still waits for its subflows to end.
    pub(super) fn release_ports(&mut self) -> io::Result<bool> {
        self.bindings
            .iter_mut()
            .for_each(|binding| binding.users.retain(|queue| !queue.is_closed()));
        if self.backend == Backend::Memory {
            self.bindings.retain(Binding::is_used);
        }
        if self.bindings.iter().all(Binding::is_used) {
            return Ok(false);
        }
        let stats = self.workers.address_stats();
        let is_busy = |ip: &IpAddr| {
            stats
                .iter()
                .any(|(stats, _)| stats.ip == *ip && stats.subflows > 0)
        };
        let is_over =
            |binding: &mut Binding| !binding.is_used() && !binding.private.iter().any(is_busy);
        for binding in self.bindings.extract_if(.., is_over) {
            binding
                .private
                .iter()
                .for_each(|&ip| self.workers.remove_source(ip));
            if self.backend == Backend::Tun {
                self.changes.withdraw(binding.public)?;
            }
        }
        Ok(!self.bindings.iter().all(Binding::is_used))
    }
}
