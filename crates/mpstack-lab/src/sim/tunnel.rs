//! One client's connections, as the daemon's tunnel holds them: in one group at each end, with a
//! pool of warm ones for new flows. The exchange of keys is left out.

use std::{collections::VecDeque, net::SocketAddr};

use anyhow::Result;
use mpstack_core::{ConnectionConfig, Group};
use mpstack_sim::{Network, Socket};

use super::Setup;

/// The daemon's default for `--warm`.
const WARM: usize = 8;
/// How many more the daemon keeps after a burst of flows. Its closing them after 20 s unused is not
/// modelled.
const MAX_SURPLUS: usize = 64;

/// One client's pool. A connection is identified by its socket at the client.
pub(super) struct Tunnel {
    client: u8,
    config: ConnectionConfig,
    server_config: ConnectionConfig,
    server: SocketAddr,
    /// The one that was last used comes first, and those still in their handshake last.
    pool: VecDeque<Socket>,
}

impl Tunnel {
    /// Starts to fill the pool.
    pub fn open(net: &mut Network, setup: &Setup, client: u8) -> Result<Self> {
        let grouped = |config: ConnectionConfig| match setup.independent {
            true => config,
            false => config.group(Group::new()),
        };
        let server_config = grouped(setup.config.clone());
        let mut tunnel = Self {
            client,
            config: grouped(setup.config_of(net, client)),
            server: net.open_port(server_config.clone())?,
            server_config,
            pool: VecDeque::new(),
        };
        tunnel.refill(net)?;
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
        let socket = self.pool.pop_front().expect("the pool is kept full");
        for end in [socket, socket.peer()] {
            if let Some(mut stream) = net.stream(end) {
                stream.start_flow();
            }
        }
        self.refill(net)?;
        Ok(socket)
    }

    /// Takes back a connection whose flow is over.
    pub fn put_back(&mut self, net: &mut Network, socket: Socket) {
        self.pool.push_front(socket);
        if self.pool.len() > WARM + MAX_SURPLUS
            && let Some(extra) = self.pool.pop_back()
        {
            net.close(extra);
            net.close(extra.peer());
        }
    }

    fn refill(&mut self, net: &mut Network) -> Result<()> {
        while self.pool.len() < WARM {
            let (client, server) =
                net.connect_from(self.client, self.server, self.config.clone())?;
            net.watch(client);
            net.watch(server);
            self.pool.push_back(client);
        }
        Ok(())
    }
}
