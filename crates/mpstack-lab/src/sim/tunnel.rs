//! One client's connections, as the daemon's tunnel holds them: in one group at each end, with a
//! pool of warm ones for new flows. The exchange of keys is left out.

use std::{collections::VecDeque, net::SocketAddr, time::Duration};

use anyhow::Result;
use mpstack_core::{ConnectionConfig, Group};
use mpstack_sim::{Network, Socket};

use super::Setup;

/// The daemon's defaults for `--warm`, `--warm-busy` and the delay before a connection's joins.
const WARM: usize = 8;
const WARM_BUSY: usize = 48;
const JOIN_DELAY: Duration = Duration::from_millis(10);
/// How many more the daemon keeps after a burst of flows. Its closing them after 20 s unused is not
/// modelled.
const MAX_SURPLUS: usize = 64;

/// One client's pool. A connection is identified by its socket at the client.
pub(super) struct Tunnel {
    client: u8,
    config: ConnectionConfig,
    server_config: ConnectionConfig,
    server: SocketAddr,
    /// How many it keeps at least, and how many while flows are being opened.
    sizes: (usize, usize),
    /// The one that was last used comes first, and those still in their handshake last.
    pool: VecDeque<Socket>,
}

impl Tunnel {
    /// Starts to fill the pool.
    pub fn open(net: &mut Network, setup: &Setup, client: u8) -> Result<Self> {
        let grouped = |config: ConnectionConfig| match setup.independent || setup.no_tunnel {
            true => config,
            false => config.group(Group::new()),
        };
        let server_config = grouped(setup.config.clone());
        let has_backup = setup.scenario.paths.iter().any(|path| path.backup);
        let sizes = match (setup.no_tunnel, has_backup) {
            (true, _) => (0, 0),
            (false, true) => (WARM, WARM),
            (false, false) => (WARM, WARM_BUSY),
        };
        let mut tunnel = Self {
            sizes,
            client,
            config: grouped(setup.config_of(net, client)).join_delay(JOIN_DELAY),
            server: net.open_port(server_config.clone())?,
            server_config,
            pool: VecDeque::new(),
        };
        tunnel.refill(net, sizes.1)?;
        Ok(tunnel)
    }

    /// Opens the network's datagram session in this tunnel's groups.
    pub fn open_datagrams(&self, net: &mut Network) {
        net.open_datagrams(&self.config, &self.server_config, None);
    }

    /// The connections that wait for a flow.
    pub fn pooled(&self) -> impl Iterator<Item = Socket> {
        self.pool.iter().copied()
    }

    /// A connection for a new flow, which may still be in its handshake.
    pub fn take(&mut self, net: &mut Network) -> Result<Socket> {
        self.refill(net, 1)?;
        let socket = self.pool.pop_front().expect("the pool is kept full");
        for end in [socket, socket.peer()] {
            if let Some(mut stream) = net.stream(end) {
                stream.start_flow();
            }
        }
        self.refill(net, self.sizes.0)?;
        Ok(socket)
    }

    /// Takes back a connection whose flow is over.
    pub fn put_back(&mut self, net: &mut Network, socket: Socket) {
        self.pool.push_front(socket);
        if (self.sizes.1 == 0 || self.pool.len() > self.sizes.1 + MAX_SURPLUS)
            && let Some(extra) = self.pool.pop_back()
        {
            net.close(extra);
            net.close(extra.peer());
        }
    }

    fn refill(&mut self, net: &mut Network, size: usize) -> Result<()> {
        while self.pool.len() < size {
            let (client, server) =
                net.connect_from(self.client, self.server, self.config.clone())?;
            net.watch(client);
            net.watch(server);
            self.pool.push_back(client);
        }
        Ok(())
    }
}
