//! A stack's place on its host: its uplinks and ports, kept in step with the workers.
//!
//! Changing the host blocks, so a [`Site`] is used from tokio's blocking threads. A change runs to
//! its end there even if the future that asked for it is dropped.

mod admission;
mod backend;
mod datagrams;
mod lanes;
mod ports;
mod supervisor;
mod view;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use mpstack_tun::{AddressPlan, Host, Lane, Monitor, PathSpec, Snapshot, Uplink, Uplinks, udp};

use crate::status::{SourceRecord, UplinkRecord};
use crate::worker::{Source, Workers};
use crate::{Builder, Carrier, lock, memory};
use admission::Admission;
pub(crate) use backend::Backend;
use ports::Binding;
use supervisor::Watch;
pub(crate) use supervisor::{Chore, SharedSite};
use view::View;

const ETHERNET_MTU: u16 = 1500;

pub(crate) struct Site {
    backend: Backend,
    plan: AddressPlan,
    workers: Workers,
    /// `None` if the stack only accepts.
    selection: Option<Uplinks>,
    allow_absent_paths: bool,
    /// The lanes that the workers have.
    lanes: Vec<Lane>,
    /// Whether each of the TUN carrier's lanes has a UDP socket.
    dials_datagrams: bool,
    bindings: Vec<Binding>,
    /// Present once the TUN carrier has listened beyond loopback.
    admission: Option<Admission>,
    announced: Vec<SocketAddr>,
    view: Arc<Mutex<View>>,
    /// Opened before the host is first read, so that no change is missed, for the supervisor to take.
    watches: [Watch; 3],
    closed: bool,
}

impl Site {
    fn new(builder: &Builder, mut backend: Backend, workers: Workers) -> Self {
        Self {
            plan: backend.host().map(|host| host.plan()).unwrap_or_default(),
            backend,
            workers,
            selection: None,
            allow_absent_paths: builder.allow_absent_paths,
            lanes: Vec::new(),
            dials_datagrams: false,
            bindings: Vec::new(),
            admission: None,
            announced: builder.announced.clone(),
            view: Arc::default(),
            watches: Default::default(),
            closed: false,
        }
    }

    pub(crate) fn on_host(
        builder: &Builder,
        backend: Backend,
        workers: Workers,
    ) -> io::Result<Self> {
        let mut site = Self::new(builder, backend, workers);
        site.watches[0] = Watch::new(Monitor::routing()?)?;
        // It takes privilege, and without that there is no firewall table to look after.
        site.watches[1] = Monitor::firewall().and_then(Watch::new).unwrap_or_default();
        site.watches[2] = Monitor::firewall_rules()
            .and_then(Watch::new)
            .unwrap_or_default();
        if !builder.accept_only {
            let selection = Uplinks::new(site.plan, builder.paths.clone());
            site.selection = Some(selection.remember_gateways(builder.carrier == Carrier::Tun));
        }
        for loopback in [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()] {
            let private = site.plan.host_address(loopback);
            // A host without this family has no such address to connect to either.
            if builder.carrier == Carrier::Tun || site.add_port(udp::Port::on_host(private)).is_ok()
            {
                site.add_fixed_source(private, loopback, ETHERNET_MTU);
            }
        }
        lock(&site.view).loopback = Some((builder.carrier, site.plan));
        site.refresh()?;
        if site.selection.is_some() && site.lanes.is_empty() {
            tracing::warn!("no uplink has an address and a default route yet");
        }
        Ok(site)
    }

    pub(crate) fn in_memory(builder: &Builder, links: &[memory::Link], workers: Workers) -> Self {
        let site = Self::new(builder, Backend::Memory, workers);
        for (index, link) in (0..).zip(links) {
            let (ip, name, uplink) = (link.address, link.name.clone(), !builder.accept_only);
            let spec = builder.paths.iter().find(|path| path.interface() == name);
            let backup = spec.is_some_and(PathSpec::is_backup);
            let source = Source {
                private: ip,
                public: ip,
                mtu: ETHERNET_MTU,
                backup,
                metered: spec.is_some_and(PathSpec::is_metered),
                link: uplink.then_some(index),
                uplink,
            };
            site.workers.add_source(&source);
            let link = Uplink {
                name,
                backup,
                addresses: vec![ip],
                problem: None,
            };
            let mut view = lock(&site.view);
            view.uplinks.extend(uplink.then(|| UplinkRecord {
                link,
                sources: vec![SourceRecord::new(ip)],
                obstacle: None,
                earlier: (0, 0),
            }));
            view.own_addresses.push(ip);
        }
        site
    }

    /// The host, for rules in its firewall.
    pub(crate) fn firewall(&mut self) -> io::Result<&mut Host> {
        match &mut self.backend {
            Backend::Tun(host) | Backend::Udp(Some(host)) => Ok(host),
            Backend::Udp(none) => Ok(none.insert(Host::claim()?)),
            Backend::Memory => Err(in_memory("intercept traffic")),
        }
    }

    fn add_port(&self, port: io::Result<udp::Port>) -> io::Result<()> {
        self.workers[0].update(|state, _| state.wire.add_port(port?))
    }

    /// Adds an address that is no uplink.
    fn add_fixed_source(&self, private: IpAddr, public: IpAddr, mtu: u16) {
        let mtu = self.inner_mtu(mtu);
        self.workers.add_source(&Source {
            private,
            public,
            mtu,
            backup: false,
            metered: false,
            link: None,
            uplink: false,
        });
    }

    fn inner_mtu(&self, mtu: u16) -> u16 {
        match self.backend {
            Backend::Udp(_) => mtu.saturating_sub(udp::OVERHEAD),
            Backend::Tun(_) | Backend::Memory => mtu,
        }
    }

    /// Resets what is still open, and restores the host.
    fn close(&mut self) -> io::Result<()> {
        self.closed = true;
        self.admission = None;
        self.workers.stop();
        self.backend.host().map_or(Ok(()), Host::restore)
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::error!("{error}");
        }
    }
}

/// Fails if a path that is no pattern names an interface that does not exist.
pub(crate) fn require_interfaces(paths: &[PathSpec]) -> io::Result<()> {
    let host = Snapshot::take()?;
    paths
        .iter()
        .filter(|path| !path.is_pattern())
        .try_for_each(|path| host.require(path.interface()))
}

fn in_memory(action: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::Unsupported,
        format!("a stack on in-memory links cannot {action}"),
    )
}
