//! The traffic of the host that we take: for a listener, or for a transparent proxy.

use std::io;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, SockFilter, Socket, Type};

use super::Host;
use crate::addresses::Family;
use crate::error::{Context, bind_failed};
use crate::intercept::{Interception, remove_dead};
use crate::{Gate, Intake, InterceptRules, Snapshot};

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
        self.gate = Some(gate.group());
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

    /// Leads the flows that `rules` take to a new device. A stack has one interception at most.
    pub fn intercept(&mut self, rules: InterceptRules, offloads: bool) -> io::Result<Intake> {
        if self.interception.is_some() {
            let message = "this stack already has an interceptor; change its rules instead";
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, message));
        }
        let (opened, intake) = Interception::open(self.plan, rules, offloads, &mut self.netlink)?;
        self.interception = Some(opened);
        self.review_firewall();
        if let Err(error) = self.reinstall().and_then(|()| remove_dead()) {
            self.stop_intercepting().ok();
            return Err(error);
        }
        Ok(intake)
    }

    /// Replaces the interception's rules in one transaction. After an error the old rules stand.
    pub fn set_intercept_rules(&mut self, rules: InterceptRules) -> io::Result<()> {
        let snapshot = Snapshot::take()?;
        let interception = self.interception.as_mut().ok_or(io::ErrorKind::NotFound)?;
        rules.check(&interception.rules, &snapshot)?;
        let before = std::mem::replace(&mut interception.rules, rules);
        self.install(&snapshot).inspect_err(|_| {
            if let Some(interception) = &mut self.interception {
                interception.rules = before;
            }
            self.install(&snapshot).ok();
        })
    }

    /// Undoes [`intercept`](Self::intercept).
    pub fn stop_intercepting(&mut self) -> io::Result<()> {
        let Some(interception) = self.interception.take() else {
            return Ok(());
        };
        // The stack's table guards the LANs again before the interception's stops doing so.
        let reinstalled = self.reinstall();
        interception.close(&mut self.netlink).and(reinstalled)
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
