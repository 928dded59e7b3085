//! The handle from which connections are opened and the stack is watched and steered.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use mpstack_core::{ConnectionConfig, Counters};
use mpstack_sched::SchedulerFactory;
use mpstack_tun::PathSpec;
use mpstack_tun::udp::Sockets;
use socket2::Type;
use tokio::net::{TcpSocket, TcpStream, ToSocketAddrs, UdpSocket, lookup_host};
use tokio::sync::mpsc;

use crate::flows::{Device, Flows, Mtu};
use crate::limits::Limits;
use crate::site::{Chore, SharedSite, Site};
use crate::wire::{DeviceWire, Wire};
use crate::worker::{Clock, Workers};
use crate::{Builder, Listener, Options, Stream, UplinkStatus, UplinkWatch, canonical, lock};
#[cfg(target_os = "linux")]
use crate::{InterceptRules, Interceptor};

/// A Multipath TCP stack. It does for its streams and listeners what the kernel does for sockets.
///
/// Clones share one stack. It runs while any of them, or any listener or stream, exists; then it
/// gives closing connections half a minute and restores the host. A program that is about to exit
/// should call [`shutdown`](Self::shutdown), so that its last writes arrive.
#[derive(Clone)]
pub struct Stack(Arc<Shared>);

struct Shared {
    site: SharedSite,
    /// Its closing tells the site that nobody uses the stack any more.
    chores: mpsc::UnboundedSender<Chore>,
    options: Mutex<Options>,
    limits: Mutex<Limits>,
    connections_made: AtomicUsize,
}

impl Stack {
    /// Starts with the defaults: the TUN carrier on every uplink.
    pub fn builder() -> Builder {
        Builder::new()
    }

    pub(crate) fn start(site: Site, options: Options, limits: Limits) -> Self {
        let (site, chores) = site.supervise();
        Self(Arc::new(Shared {
            site,
            chores,
            options: options.into(),
            limits: limits.into(),
            connections_made: 0.into(),
        }))
    }

    /// Opens a connection with the stack's [`options`](Self::options), trying each address in turn.
    ///
    /// It returns after the first handshake; the other uplinks join in the background. An address
    /// of this host is reached directly, on one path.
    ///
    /// # Errors
    ///
    /// Those of TCP, such as `ConnectionRefused` and `TimedOut`; `NetworkUnreachable` if no uplink
    /// has the address's family; `QuotaExceeded` at the limit of connections.
    pub async fn connect(&self, address: impl ToSocketAddrs) -> io::Result<Stream> {
        self.connect_with(address, self.options()).await
    }

    /// Like [`connect`](Self::connect), with other options.
    pub async fn connect_with(
        &self,
        address: impl ToSocketAddrs,
        options: Options,
    ) -> io::Result<Stream> {
        let mut result = Err(no_address());
        for remote in resolve(address).await? {
            result = self.connect_to(remote, options.clone()).await;
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// Like [`connect_with`](Self::connect_with), through nothing but the
    /// [uplink](UplinkStatus::name) that is named, as for trying or measuring it. It fails like
    /// [`udp_through`](Self::udp_through) if that uplink cannot lead to `remote`.
    #[doc(hidden)]
    pub async fn connect_through(
        &self,
        uplink: &str,
        remote: SocketAddr,
        mut options: Options,
    ) -> io::Result<Stream> {
        let source = self.0.site.view().source(uplink, remote.ip(), &options)?;
        options.config = options.config.local_ip(source);
        self.connect_to(remote, options).await
    }

    async fn connect_to(&self, remote: SocketAddr, mut options: Options) -> io::Result<Stream> {
        let site = &self.0.site;
        if let Some(source) = site.view().source_for_own_host(remote.ip())? {
            options.config = options.config.local_ip(source);
        }
        site.view().may_fall_back |= options.udp_fallback;
        let turn = self.0.connections_made.fetch_add(1, Ordering::Relaxed);
        let worker = &site.workers[turn % site.workers.len()];
        let id = worker.update(|state, now| state.connect(now, remote, options))?;
        let mut stream = Stream::new(self.clone(), worker.clone(), id);
        poll_fn(|cx| stream.poll_connected(cx)).await?;
        Ok(stream)
    }

    /// Accepts MPTCP and plain TCP at an address of this host, with the stack's
    /// [`options`](Self::options). `[::]` takes both families, and port 0 picks a free port.
    ///
    /// # Errors
    ///
    /// Those of binding a kernel socket, such as `AddrInUse` and `AddrNotAvailable`.
    pub async fn listen(&self, address: impl ToSocketAddrs) -> io::Result<Listener> {
        self.listen_with(address, self.options()).await
    }

    /// Like [`listen`](Self::listen), with other options.
    pub async fn listen_with(
        &self,
        address: impl ToSocketAddrs,
        options: Options,
    ) -> io::Result<Listener> {
        let mut result = Err(no_address());
        for local in resolve(address).await? {
            let (stack, options) = (self.clone(), options.clone());
            let listen =
                move |site: &mut Site| Ok(Listener::new(stack, site.listen(local, &options)?));
            result = self.0.site.run(listen).await;
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// Takes over the TCP, UDP and ping that `rules` pick, once the host's firewall has let them
    /// out. Needs `CAP_NET_ADMIN`, `nft`, a TUN device and Linux 5.9 on either carrier.
    ///
    /// ```no_run
    /// use mpstack::{InterceptRules, Verdict};
    ///
    /// # async fn start(stack: mpstack::Stack) -> std::io::Result<()> {
    /// let rules = InterceptRules::new()
    ///     .interface("lan0")
    ///     .destination(([192, 168, 0, 0].into(), 16), Verdict::Leave);
    /// let interceptor = stack.intercept(rules).await?;
    /// let incoming = interceptor.accept().await?;
    /// let far = stack.connect(incoming.ends().outer).await?;
    /// let near = incoming.accept().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if the stack has an interceptor.
    #[cfg(target_os = "linux")]
    pub async fn intercept(&self, rules: InterceptRules) -> io::Result<Interceptor> {
        rules.validate()?;
        let stack = self.clone();
        self.0.site.run(|site| site.intercept(stack, rules)).await
    }

    /// Ends the flows that arrive on a `device` of yours, whose packets have up to `mtu` bytes.
    pub fn flows(&self, device: impl Device, mtu: u16) -> io::Result<Flows> {
        let wire = Wire::Device(DeviceWire::new(device));
        Flows::start(self.clone(), wire, Clock::of_runtime(), Mtu(mtu))
    }

    /// Connects a UDP socket of the kernel to `remote` through the [uplink](UplinkStatus::name)
    /// that is named, whichever the host's routes prefer.
    ///
    /// # Errors
    ///
    /// `NetworkUnreachable` if that uplink is unusable or lacks the family of `remote`, and
    /// `Unsupported` on in-memory links and handed-over sockets.
    #[doc(hidden)]
    pub async fn udp_through(&self, uplink: &str, remote: SocketAddr) -> io::Result<UdpSocket> {
        let socket = self.0.site.view().socket(uplink, remote, Type::DGRAM)?;
        socket.connect(&remote.into())?;
        UdpSocket::from_std(socket.into())
    }

    /// Like [`udp_through`](Self::udp_through), for the kernel's plain TCP.
    #[doc(hidden)]
    pub async fn tcp_through(&self, uplink: &str, remote: SocketAddr) -> io::Result<TcpStream> {
        let socket = self.0.site.view().socket(uplink, remote, Type::STREAM)?;
        TcpSocket::from_std_stream(socket.into())
            .connect(remote)
            .await
    }

    /// The uplinks that those two can use for `remote`.
    #[cfg(target_os = "linux")]
    #[doc(hidden)]
    pub fn routes_to(&self, remote: std::net::IpAddr) -> Vec<crate::host::UplinkRoute> {
        crate::host::UplinkRoute::all(&self.0.site.view().lanes, remote)
    }

    /// The options that [`connect`](Self::connect) and [`listen`](Self::listen) use.
    pub fn options(&self) -> Options {
        lock(&self.0.options).clone()
    }

    /// Changes the scheduler of every connection and listener, and of those to come.
    pub fn set_scheduler(&self, scheduler: impl Into<SchedulerFactory>) {
        let scheduler = scheduler.into();
        let mut options = lock(&self.0.options);
        *options = options.clone().scheduler(scheduler.clone());
        for worker in self.0.site.workers.iter() {
            worker.update(|state, _| {
                state.endpoint.set_scheduler(scheduler.clone());
                state.local_queues.wanted = options.reads_local_queue;
            });
        }
    }

    /// Changes [`Builder::max_connections`] and [`Builder::max_memory`]. Nothing that exists is closed.
    pub fn set_limits(&self, max_connections: usize, max_memory: usize) {
        let mut limits = lock(&self.0.limits);
        (limits.connections, limits.memory) = (max_connections, max_memory);
        limits.apply(&self.0.site.workers);
    }

    /// Has these workers' buffers count towards the limit on memory.
    pub(crate) fn share_memory(&self, inner: &Workers) {
        let mut limits = lock(&self.0.limits);
        limits.add_inner(inner);
        limits.apply(&self.0.site.workers);
    }

    /// Changes [`Options::max_subflows`] and [`Options::timeout`] for the connections to come, those
    /// of every listener included.
    pub fn set_connection_limits(&self, max_subflows: usize, timeout: Duration) {
        let change = |config: ConnectionConfig| config.max_subflows(max_subflows).timeout(timeout);
        let mut options = lock(&self.0.options);
        options.config = change(options.config.clone());
        for worker in self.0.site.workers.iter() {
            worker.update(|state, _| state.endpoint.reconfigure_listeners(change));
        }
    }

    /// Replaces the choice of uplinks, as given to [`Builder::path`], without closing a connection.
    /// After an error the old choice stands.
    pub async fn set_paths(&self, paths: impl IntoIterator<Item = PathSpec>) -> io::Result<()> {
        let paths = paths.into_iter().collect();
        self.0.site.run(move |site| site.set_paths(paths)).await
    }

    /// Gives a stack [on sockets](Builder::build_on_sockets) one that is bound, not connected, and
    /// tied to a network, as by Android's `Network.bindSocket`. Open connections join from it.
    ///
    /// `uplink` is a name of your choice. It has one socket for IPv4 and one for IPv6 at most, and a
    /// newer one replaces the older. Packets keep to 1,280 bytes.
    ///
    /// # Errors
    ///
    /// `Unsupported` on any other stack, and `QuotaExceeded` past 32 uplinks.
    pub async fn add_socket(
        &self,
        uplink: impl Into<PathSpec>,
        socket: std::net::UdpSocket,
    ) -> io::Result<()> {
        let uplink = uplink.into();
        let add = move |site: &mut Site| site.change_sockets(|all| all.insert(uplink, socket));
        self.0.site.run(add).await
    }

    /// Closes the [sockets](Self::add_socket) of an uplink, if it has any, and moves their data to
    /// the others. It then shows as [absent](crate::UplinkState::Absent).
    pub async fn remove_sockets(&self, uplink: &str) -> io::Result<()> {
        let uplink = uplink.to_owned();
        let remove = move |all: &mut Sockets| {
            all.remove(&uplink);
            Ok(())
        };
        self.0.site.run(|site| site.change_sockets(remove)).await
    }

    /// How each uplink is doing.
    pub fn uplinks(&self) -> Vec<UplinkStatus> {
        self.0.site.uplinks()
    }

    /// Follows the uplinks' changes. While a watch exists the stack does not log them itself.
    pub fn watch_uplinks(&self) -> UplinkWatch {
        UplinkWatch::new(self.0.site.clone())
    }

    /// Counts of notable events, such as fallbacks and malformed packets.
    pub fn counters(&self) -> Counters {
        let mut sum = Counters::default();
        self.0
            .site
            .workers
            .iter()
            .for_each(|worker| sum += worker.lock().endpoint.counters());
        sum
    }

    /// How many connections exist, among them dropped streams that are still closing.
    #[doc(hidden)]
    pub fn connection_count(&self) -> usize {
        self.connections_per_worker().iter().sum()
    }

    /// How those connections are spread over the [workers](Builder::workers).
    #[doc(hidden)]
    pub fn connections_per_worker(&self) -> Vec<usize> {
        self.0
            .site
            .workers
            .iter()
            .map(|worker| worker.lock().endpoint.connection_count())
            .collect()
    }

    /// Whether the TUN device's [offloads](Builder::offload) are in effect.
    pub fn offloads(&self) -> bool {
        self.0.site.workers[0].lock().wire.offloads()
    }

    /// Waits until the stack can no longer work, as when its device is deleted, and says why.
    pub async fn failed(&self) -> io::Error {
        self.0.site.workers.failure().await
    }

    /// Refuses new connections, gives open ones up to `grace` to end, resets the rest and restores
    /// the host. It may be called again, for instance with a shorter `grace`.
    pub async fn shutdown(&self, grace: Duration) -> io::Result<()> {
        self.0.site.shutdown(grace).await
    }

    pub(crate) fn site(&self) -> &SharedSite {
        &self.0.site
    }

    pub(crate) fn assign(&self, chore: Chore) {
        // If the site has already closed, there is nothing left to tidy.
        self.0.chores.send(chore).ok();
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stack").finish_non_exhaustive()
    }
}

async fn resolve(address: impl ToSocketAddrs) -> io::Result<Vec<SocketAddr>> {
    Ok(lookup_host(address).await?.map(canonical).collect())
}

fn no_address() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "the name has no address")
}
