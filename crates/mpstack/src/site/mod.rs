//! A stack's site: its uplinks, its ports and its changes to the host, kept in step with the workers.
//!
//! Changing the host blocks, so a [`Site`] is used from tokio's blocking threads. A change runs to
//! its end there even if the future that asked for it is dropped.

#[cfg_attr(not(target_os = "linux"), path = "unchanged.rs")]
mod changes;
mod datagrams;
mod lanes;
mod passage;
mod ports;
mod supervisor;
mod view;
mod watch;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use mpstack_tun::{AddressPlan, Lane, PathSpec, Uplinks, udp};

#[cfg(feature = "memory")]
use crate::memory;
use crate::platform::Platform;
use crate::worker::{Carriage, Source, Workers};
use crate::{Carrier, lock};
pub(crate) use changes::Changes;
use passage::{Deafness, Fallback};
use ports::Binding;
pub(crate) use supervisor::{Chore, SharedSite};
use view::View;
use watch::Watch;

const ETHERNET_MTU: u16 = 1500;

/// The options of the [`Builder`](crate::Builder) that concern the host.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub carrier: Carrier,
    pub paths: Vec<PathSpec>,
    pub accept_only: bool,
    pub offload: bool,
    pub allow_absent_paths: bool,
    pub announced: Vec<SocketAddr>,
    pub platform: Platform,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Backend {
    Tun,
    Udp,
    Memory,
}

pub(crate) struct Site {
    backend: Backend,
    platform: Platform,
    changes: Changes,
    /// Present if the application hands over its uplinks.
    sockets: Option<udp::Sockets>,
    plan: AddressPlan,
    workers: Workers,
    /// `None` if the stack only accepts.
    selection: Option<Uplinks>,
    allow_absent_paths: bool,
    #[cfg(target_os = "linux")]
    offload: bool,
    /// The lanes (an uplink in one address family) that the workers send from.
    lanes: Vec<Lane>,
    /// Whether each of the TUN carrier's lanes has a UDP socket.
    dials_datagrams: bool,
    /// By the private address of a lane, and of a socket.
    fallbacks: HashMap<IpAddr, Fallback>,
    deafness: HashMap<IpAddr, Deafness>,
    bindings: Vec<Binding>,
    announced: Vec<SocketAddr>,
    view: Arc<Mutex<View>>,
    /// Opened before the host is first read, so that no change is missed. The supervisor takes them.
    watches: [Watch; 3],
    closed: bool,
}

impl Site {
    fn new(settings: &Settings, backend: Backend, workers: Workers) -> Self {
        Self {
            backend,
            platform: settings.platform,
            changes: Changes::default(),
            sockets: None,
            plan: AddressPlan::default(),
            workers,
            selection: None,
            allow_absent_paths: settings.allow_absent_paths,
            #[cfg(target_os = "linux")]
            offload: settings.offload,
            lanes: Vec::new(),
            dials_datagrams: false,
            fallbacks: HashMap::new(),
            deafness: HashMap::new(),
            bindings: Vec::new(),
            announced: settings.announced.clone(),
            view: Arc::default(),
            watches: Default::default(),
            closed: false,
        }
    }

    pub(crate) fn on_host(
        settings: &Settings,
        changes: Changes,
        sockets: Option<udp::Sockets>,
        workers: Workers,
    ) -> io::Result<Self> {
        let backend = match settings.carrier {
            Carrier::Tun => Backend::Tun,
            Carrier::Udp => Backend::Udp,
        };
        let mut site = Self::new(settings, backend, workers);
        if sockets.is_none() {
            site.watches = Watch::all(site.platform)?;
        }
        lock(&site.view).has_handed_sockets = sockets.is_some();
        (site.plan, site.changes, site.sockets) = (changes.plan(), changes, sockets);
        if !settings.accept_only {
            let selection = Uplinks::new(site.plan, settings.paths.clone());
            site.selection = Some(selection.remember_gateways(settings.carrier == Carrier::Tun));
        }
        for loopback in [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()] {
            let private = site.plan.host_address(loopback);
            // A host without this family has no such address to connect to either.
            if settings.carrier == Carrier::Tun
                || site.add_port(udp::BoundSocket::on_host(private)).is_ok()
            {
                site.add_fixed_source(private, loopback, ETHERNET_MTU, Carriage::Native);
            }
        }
        lock(&site.view).loopback = Some((settings.carrier, site.plan));
        site.refresh()?;
        if site.selection.is_some() && site.sockets.is_none() && site.lanes.is_empty() {
            tracing::warn!("no uplink has an address and a default route yet");
        }
        Ok(site)
    }

    #[cfg(feature = "memory")]
    pub(crate) fn in_memory(settings: &Settings, links: &[memory::Link], workers: Workers) -> Self {
        use mpstack_tun::Uplink;

        use crate::status::{SourceRecord, UplinkRecord};

        let site = Self::new(settings, Backend::Memory, workers);
        for (index, link) in (0..).zip(links) {
            let (ip, name, uplink) = (link.address, link.name.clone(), !settings.accept_only);
            let spec = settings.paths.iter().find(|path| path.interface() == name);
            let backup = spec.is_some_and(PathSpec::is_backup);
            let source = Source {
                private: ip,
                public: ip,
                mtu: ETHERNET_MTU,
                backup,
                metered: spec.is_some_and(PathSpec::is_metered),
                reserve: mpstack_core::Reserve {
                    overflow: spec.is_some_and(PathSpec::is_overflow),
                    interactive: spec.is_some_and(PathSpec::is_interactive),
                },
                carriage: Carriage::Native,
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
    #[cfg(target_os = "linux")]
    pub(crate) fn firewall(&mut self) -> io::Result<&mut mpstack_tun::Host> {
        match self.backend {
            Backend::Memory => Err(in_memory("intercept traffic")),
            _ if self.platform.is_portable => {
                Err(unsupported("a portable stack cannot intercept traffic"))
            }
            _ => self.changes.host(),
        }
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn intercept(
        &mut self,
        stack: crate::Stack,
        rules: crate::InterceptRules,
    ) -> io::Result<crate::Interceptor> {
        let offload = self.offload;
        let intake = self.firewall()?.intercept(rules, offload)?;
        match crate::Interceptor::new(stack, intake) {
            Ok(interceptor) => {
                self.changes.flows = Some(interceptor.workers().clone());
                Ok(interceptor)
            }
            Err(error) => self.firewall()?.stop_intercepting().and(Err(error)),
        }
    }

    fn add_port(&self, port: io::Result<udp::BoundSocket>) -> io::Result<()> {
        self.workers[0].update(|state, _| state.wire.add_port(port?))
    }

    /// Adds an address that is no uplink.
    fn add_fixed_source(&self, private: IpAddr, public: IpAddr, mtu: u16, carriage: Carriage) {
        let mtu = self.inner_mtu(mtu, carriage);
        self.workers.add_source(&Source {
            private,
            public,
            mtu,
            backup: false,
            metered: false,
            reserve: mpstack_core::Reserve::default(),
            carriage,
            link: None,
            uplink: false,
        });
    }

    fn inner_mtu(&self, mtu: u16, carriage: Carriage) -> u16 {
        match (self.backend, carriage) {
            (Backend::Udp, _) | (_, Carriage::Twin | Carriage::TwinOnTrial) => {
                mtu.saturating_sub(udp::OVERHEAD)
            }
            _ => mtu,
        }
    }

    /// Resets what is still open, and restores the host.
    fn close(&mut self) -> io::Result<()> {
        self.closed = true;
        self.workers.stop();
        self.changes.restore()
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
pub(crate) fn require_interfaces(platform: Platform, paths: &[PathSpec]) -> io::Result<()> {
    let host = (platform.read_host)()?;
    paths
        .iter()
        .filter(|path| !path.is_pattern())
        .try_for_each(|path| host.require(path.interface()))
}

fn in_memory(action: &str) -> io::Error {
    unsupported(&format!("a stack on in-memory links cannot {action}"))
}

fn unsupported(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, message)
}
