//! Choosing what a stack runs on, and starting it.

use std::io;
use std::net::{IpAddr, SocketAddr};

use mpstack_core::{Endpoint, EndpointConfig};
use mpstack_tun::PathSpec;
use mpstack_tun::udp::Sockets;

use crate::limits::Limits;
#[cfg(feature = "memory")]
use crate::memory;
use crate::platform::Platform;
use crate::site::{self, Changes, Site};
use crate::wire::{UdpWire, Wire};
use crate::worker::{Clock, Workers};
use crate::{Carrier, Options, Stack};

const MAX_WORKERS: usize = 256;
/// A connection has no more paths than this, so a client could not use further addresses.
const MAX_ANNOUNCED: usize = mpstack_sched::MAX_PATHS;

/// Configures a [`Stack`]. Made by [`Stack::builder`].
///
/// ```no_run
/// use mpstack::{PathSpec, Stack};
///
/// # async fn start() -> std::io::Result<()> {
/// let stack = Stack::builder()
///     .path("eth0")
///     .path(PathSpec::new("wwan*").backup(true))
///     .build()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    site: site::Settings,
    workers: usize,
    options: Options,
    deny_initial_joins: bool,
    max_connections: usize,
    max_memory: usize,
}

impl Builder {
    pub(crate) fn new() -> Self {
        Self {
            site: site::Settings {
                carrier: Carrier::default(),
                paths: Vec::new(),
                accept_only: false,
                offload: true,
                allow_absent_paths: false,
                announced: Vec::new(),
                platform: Platform::NATIVE,
            },
            workers: 1,
            options: Options::default(),
            deny_initial_joins: false,
            max_connections: 100_000,
            max_memory: 1 << 30,
        }
    }

    /// How packets reach the network.
    pub fn carrier(mut self, carrier: Carrier) -> Self {
        self.site.carrier = carrier;
        self
    }

    /// Chooses the UDP carrier, and runs it as on systems other than Linux, for testing.
    #[cfg(feature = "portable")]
    pub fn portable(mut self) -> Self {
        self.site.carrier = Carrier::Udp;
        self.site.platform = Platform::PORTABLE;
        self
    }

    /// Adds an uplink, or several by a pattern. The first opens connections while it works.
    ///
    /// With none, the stack uses every interface that has an address and a default route, the
    /// lowest metric first. Either way it follows them as they come, go and are renumbered.
    pub fn path(mut self, path: impl Into<PathSpec>) -> Self {
        self.site.paths.push(path.into());
        self
    }

    /// Waits for a named interface that does not exist yet, where the default is to fail.
    #[doc(hidden)]
    pub fn allow_absent_paths(mut self, allow_absent_paths: bool) -> Self {
        self.site.allow_absent_paths = allow_absent_paths;
        self
    }

    /// Makes a server: it takes no uplinks, and answers by the host's ordinary routes.
    pub fn accept_only(mut self, accept_only: bool) -> Self {
        self.site.accept_only = accept_only;
        self
    }

    /// Leaves segmentation and checksums to the kernel, which is several times faster. On by default.
    pub fn offload(mut self, offload: bool) -> Self {
        self.site.offload = offload;
        self
    }

    /// Shares the connections among this many tasks, each with its own queue of the TUN device.
    /// More than the default of one helps only with as many threads in the runtime and many busy
    /// connections. The other carriers always have one.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// The options of [`Stack::connect`] and [`Stack::listen`].
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Invites clients to open subflows to `address` as well (ADD_ADDR), and accepts them there.
    /// Port 0 stands for the listener's. Up to eight can be given.
    pub fn announce(mut self, address: SocketAddr) -> Self {
        self.site.announced.push(address);
        self
    }

    /// Tells clients to open further subflows only to [announced](Self::announce) addresses, as a
    /// server behind a load balancer must (the C flag of RFC 8684 3.1).
    pub fn deny_initial_joins(self, deny_initial_joins: bool) -> Self {
        Self {
            deny_initial_joins,
            ..self
        }
    }

    /// Refuses connections past this number. The default is 100,000.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self {
            max_connections,
            ..self
        }
    }

    /// Keeps each connection's buffers small once all buffers together hold this many bytes. The
    /// default is 1 GiB.
    pub fn max_memory(self, max_memory: usize) -> Self {
        Self { max_memory, ..self }
    }

    /// Prepares the host and starts the stack.
    ///
    /// The TUN carrier adds a device, routing rules and one nftables table, and turns forwarding on
    /// for its own packets. First it removes what a killed process may have left of these.
    ///
    /// # Errors
    ///
    /// The message gives the cause and the fix, and the host is left as it was. The kind is
    /// `PermissionDenied` without privilege, `NotFound` for a missing interface or program,
    /// `Unsupported` for the TUN carrier off Linux, and
    /// `InvalidInput` for settings that cannot work.
    pub async fn build(self) -> io::Result<Stack> {
        self.check()?;
        tokio::task::spawn_blocking(move || self.build_on_host(None)).await?
    }

    fn check(&self) -> io::Result<()> {
        let is_no_host = |ip: IpAddr| ip.is_unspecified() || ip.is_multicast();
        let message = if !(1..=MAX_WORKERS).contains(&self.workers) {
            format!("the number of workers must be from 1 to {MAX_WORKERS}")
        } else if self.site.announced.len() > MAX_ANNOUNCED {
            format!("at most {MAX_ANNOUNCED} addresses can be announced")
        } else if let Some(address) = self.site.announced.iter().find(|at| is_no_host(at.ip())) {
            format!("cannot announce {address}: no client can connect to it")
        } else if self.deny_initial_joins && self.site.announced.is_empty() {
            "with initial joins denied and no address announced, no subflow could join".into()
        } else {
            return Ok(());
        };
        Err(io::Error::new(io::ErrorKind::InvalidInput, message))
    }

    /// Starts a stack on the UDP carrier whose uplinks are the sockets given to
    /// [`Stack::add_socket`]. It never reads the host's interfaces, which Android restricts. The
    /// carrier, paths, offload and workers do not apply.
    ///
    /// ```no_run
    /// # async fn start(wifi: std::net::UdpSocket, cell: std::net::UdpSocket) -> std::io::Result<()> {
    /// let stack = mpstack::Stack::builder().build_on_sockets().await?;
    /// stack.add_socket("wifi", wifi).await?;
    /// stack.add_socket(mpstack::PathSpec::new("cell").metered(true), cell).await?;
    /// # Ok(()) }
    /// ```
    pub async fn build_on_sockets(mut self) -> io::Result<Stack> {
        self.check()?;
        self.site.carrier = Carrier::Udp;
        self.site.paths.clear();
        self.site.platform = Platform::BLIND;
        tokio::task::spawn_blocking(move || self.build_on_host(Some(Sockets::default()))).await?
    }

    fn build_on_host(self, sockets: Option<Sockets>) -> io::Result<Stack> {
        if !self.site.allow_absent_paths {
            site::require_interfaces(self.site.platform, &self.site.paths)?;
        }
        let (changes, wires) = match self.site.carrier {
            Carrier::Tun => Changes::with_device(self.site.offload, self.workers)?,
            Carrier::Udp => {
                if self.workers > 1 {
                    tracing::warn!("the UDP carrier runs one worker, not {}", self.workers);
                }
                (
                    Changes::default(),
                    vec![Wire::Udp(UdpWire::new(self.site.platform))],
                )
            }
        };
        let workers = self.start_workers(wires, Clock::of(self.site.platform))?;
        let limits = Limits::new(self.max_connections, self.max_memory);
        let site = Site::on_host(&self.site, changes, sockets, workers)?;
        Ok(Stack::start(site, self.options, limits))
    }

    /// Starts a stack on `links`, the first of which opens connections. The carrier, offload and
    /// workers do not apply, and a [`path`](Self::path) only marks the link of that name as a backup or metered.
    ///
    /// # Errors
    ///
    /// `AddrInUse` if another stack has one of the links.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    #[cfg(feature = "memory")]
    pub fn build_in_memory(self, links: &[memory::Link]) -> io::Result<Stack> {
        self.check()?;
        let wire = Wire::Memory(memory::Attachment::new(links)?);
        let workers = self.start_workers(vec![wire], Clock::of_runtime())?;
        Ok(Stack::start(
            Site::in_memory(&self.site, links, workers),
            self.options,
            Limits::new(self.max_connections, self.max_memory),
        ))
    }

    fn start_workers(&self, wires: Vec<Wire>, clock: Clock) -> io::Result<Workers> {
        let count = wires.len();
        let config = EndpointConfig::default()
            .deny_initial_joins(self.deny_initial_joins)
            .max_connections(self.max_connections.div_ceil(count))
            .max_memory(self.max_memory / count);
        let config = self
            .site
            .announced
            .iter()
            .copied()
            .fold(config, EndpointConfig::announce);
        let shards = wires.into_iter().enumerate().map(|(index, wire)| {
            let mut seed = [0; 32];
            getrandom::fill(&mut seed)?;
            Ok((
                Endpoint::new(config.clone().shard(index, count), seed),
                wire,
            ))
        });
        Workers::start(shards.collect::<io::Result<_>>()?, clock)
    }
}
