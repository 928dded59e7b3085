//! The traffic of the host that we take: for a listener, or for a transparent proxy.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};

use ipnet::IpNet;
use socket2::{Domain, SockFilter, Socket, Type};

use super::{Capture, Host, InterceptRules, Interception, Verdict};
use crate::addresses::Family;
use crate::error::{Context, bind_failed};
use crate::{Gate, Snapshot, Tap};

/// A port that is translated to one of the stack's private addresses.
#[derive(Debug)]
pub(super) struct Exposure {
    pub public: SocketAddr,
    number: u16,
    /// Never receives anything. It keeps other programs off the port and shows it in `ss`.
    reservation: Socket,
}

impl Host {
    /// Subjects [exposed](Self::expose) ports to the host's INPUT rules, which they otherwise
    /// bypass. From here on a connection starts only through the gate, so it must be read.
    pub fn open_gate(&mut self) -> io::Result<Gate> {
        let gate = Gate::open(self.plan).doing("use nfnetlink_log and nf_conntrack_netlink")?;
        self.gate = Some(gate.group);
        self.reinstall().inspect_err(|_| self.gate = None)?;
        Ok(gate)
    }

    /// Sends TCP for `address` to the device, from the network and from this host alike.
    ///
    /// Returns the address, with a free port in place of 0, and the private addresses at which
    /// its packets arrive: two for `[::]`, otherwise one. The port stays the same.
    pub fn expose(&mut self, address: SocketAddr) -> io::Result<(SocketAddr, Vec<IpAddr>)> {
        if let IpAddr::V6(ip) = address.ip()
            && (ip.is_loopback() || ip.is_unicast_link_local())
        {
            let message = format!(
                "cannot listen on {address}: Linux forwards neither IPv6 loopback nor link-local \
                 traffic to a TUN device; use 127.0.0.1 or a routable address"
            );
            return Err(io::Error::new(io::ErrorKind::AddrNotAvailable, message));
        }
        let taken = |number| {
            self.exposures
                .iter()
                .any(|exposure| exposure.number == number)
        };
        let number = self.plan.free_port_number(taken)?;
        let (reservation, public) = bind(address).map_err(|error| bind_failed(address, error))?;
        // While our table is gone, the kernel would answer joins as plain TCP, and the client would
        // blame its links.
        let drop_all = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
        (reservation.attach_filter(&[drop_all])).doing(format_args!("reserve {public}"))?;
        let exposure = Exposure {
            public,
            number,
            reservation,
        };
        let private = self.private_addresses(&exposure);
        self.exposures.push(exposure);
        let installed = self.reinstall().and_then(|()| {
            let listening = self
                .exposures
                .last()
                .map_or(Ok(()), |new| new.reservation.listen(1));
            listening.map_err(|error| bind_failed(address, error))
        });
        if let Err(error) = installed {
            self.withdraw(public).ok();
            return Err(error);
        }
        Ok((public, private))
    }

    /// Undoes [`expose`](Self::expose). Connections that exist keep their translation.
    pub fn withdraw(&mut self, public: SocketAddr) -> io::Result<()> {
        self.exposures.retain(|exposure| exposure.public != public);
        self.reinstall()
    }

    /// Redirects TCP that arrives on `interface` to a new non-blocking socket, unless it is for
    /// this host, for a subnet of an interface without a default route, or for `bypass`.
    pub fn intercept(&mut self, interface: &str, bypass: &[IpNet]) -> io::Result<TcpListener> {
        let leave = |rules: InterceptRules, network: &IpNet| {
            rules.destination((network.addr(), network.prefix_len()), Verdict::Leave)
        };
        let rules = InterceptRules::new().interface(interface);
        self.intercept_with(bypass.iter().fold(rules, leave))
    }

    /// Redirects the TCP that `rules` take to a new non-blocking socket.
    pub fn intercept_with(&mut self, rules: InterceptRules) -> io::Result<TcpListener> {
        rules.check(&InterceptRules::new(), &Snapshot::take()?)?;
        let any = |family: Family| bind(SocketAddr::new(family.unspecified(), 0));
        let open = || {
            let bound = any(Family::V6).or_else(|_| any(Family::V4));
            let (socket, address) = bound.doing("open the transparent port")?;
            io::Result::Ok((socket, address.port()))
        };
        let ((socket, port), (closed, closed_port)) = (open()?, open()?);
        socket.set_nonblocking(true)?;
        // Otherwise another program could share the port, and listen on it.
        closed.set_reuse_address(false)?;
        self.interceptions.push(Interception {
            rules,
            port,
            closed_port,
            _closed: closed,
        });
        if let Err(error) = self.reinstall().and_then(|()| socket.listen(4096)) {
            self.stop_intercepting(port).ok();
            return Err(error);
        }
        Ok(socket.into())
    }

    /// Replaces the rules of the interception whose socket has `port`, in one transaction.
    /// Existing connections are not affected. After an error the old rules stand.
    pub fn set_intercept_rules(&mut self, port: u16, rules: InterceptRules) -> io::Result<()> {
        let index = self.interceptions.iter().position(|old| old.port == port);
        let index = index.ok_or(io::ErrorKind::NotFound)?;
        self.replace_rules(rules, |host| &mut host.interceptions[index].rules)
    }

    /// Undoes the [`intercept`](Self::intercept) whose socket has `port`.
    pub fn stop_intercepting(&mut self, port: u16) -> io::Result<()> {
        self.interceptions
            .retain(|interception| interception.port != port);
        self.reinstall()
    }

    /// Routes the UDP and ping that `rules` take to a new device.
    pub fn capture(&mut self, rules: InterceptRules) -> io::Result<Tap> {
        let (capture, tap) = Capture::open(self.plan, rules, &self.captures, &mut self.netlink)?;
        self.captures.push(capture);
        self.review_firewall();
        if let Err(error) = self.reinstall() {
            self.stop_capturing(tap.number()).ok();
            return Err(error);
        }
        Ok(tap)
    }

    /// Replaces the rules of the capture with that [number](Tap::number), in one transaction. After
    /// an error the old rules stand.
    pub fn set_capture_rules(&mut self, number: u8, rules: InterceptRules) -> io::Result<()> {
        let index = self.captures.iter().position(|old| old.number == number);
        let index = index.ok_or(io::ErrorKind::NotFound)?;
        self.replace_rules(rules, |host| &mut host.captures[index].rules)
    }

    /// Undoes the [`capture`](Self::capture) with that [number](Tap::number).
    pub fn stop_capturing(&mut self, number: u8) -> io::Result<()> {
        self.captures.retain(|capture| capture.number != number);
        self.reinstall()
    }

    fn replace_rules(
        &mut self,
        rules: InterceptRules,
        place: impl Fn(&mut Self) -> &mut InterceptRules,
    ) -> io::Result<()> {
        let snapshot = Snapshot::take()?;
        rules.check(place(self), &snapshot)?;
        let before = std::mem::replace(place(self), rules);
        self.install(&snapshot).inspect_err(|_| {
            *place(self) = before;
            self.install(&snapshot).ok();
        })
    }

    pub(super) fn private_addresses(&self, exposure: &Exposure) -> Vec<IpAddr> {
        let public = exposure.public.ip();
        let wanted = |family| family == Family::of(public) || public == Family::V6.unspecified();
        let families = self
            .device
            .unwrap_or_default()
            .iter()
            .filter(|&&family| wanted(family));
        families
            .map(|&family| self.plan.address(family, exposure.number))
            .collect()
    }

    fn reinstall(&mut self) -> io::Result<()> {
        self.install(&Snapshot::take()?)
    }
}

fn bind(address: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    let bound = socket.local_addr()?.as_socket().unwrap_or(address);
    Ok((socket, bound))
}
