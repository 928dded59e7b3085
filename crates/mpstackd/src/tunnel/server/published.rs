//! The server's side of `--publish`: ports that are open for one account.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard},
};

use tokio::{
    net::{TcpListener, UdpSocket},
    sync::{OwnedMutexGuard, watch},
};

use crate::{
    datagrams, lock,
    net::{ServerPort, tcp},
};

#[derive(Default)]
pub struct Published(Mutex<HashMap<ServerPort, Arc<Slot>>>);

#[derive(Default)]
struct Slot {
    /// How often it was asked for.
    requests: watch::Sender<u64>,
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// The right to a port. Drop it after its listener, so that the next tenant can bind.
pub struct Tenancy {
    requests: watch::Receiver<u64>,
    number: u64,
    _turn: OwnedMutexGuard<()>,
}

pub enum PortListener {
    Tcp(TcpListener),
    Udp(UdpSocket),
}

impl Published {
    /// Takes the port from whichever of the account's channels has it: a client that restarted
    /// cannot close its old one.
    pub async fn open(&self, ip: IpAddr, port: ServerPort) -> io::Result<(Tenancy, PortListener)> {
        let slot = self.slots().entry(port).or_default().clone();
        let mut number = 0;
        slot.requests.send_modify(|requests| {
            *requests += 1;
            number = *requests;
        });
        let turn = slot.turn.clone().lock_owned().await;
        let address = SocketAddr::new(ip, port.number.get());
        let listener = match port.is_udp {
            true => PortListener::Udp(datagrams::bind(address)?),
            false => PortListener::Tcp(tcp::listen(address)?),
        };
        Ok((
            Tenancy {
                requests: slot.requests.subscribe(),
                number,
                _turn: turn,
            },
            listener,
        ))
    }

    pub fn ports(&self) -> Vec<ServerPort> {
        let slots = self.slots();
        let open = slots
            .iter()
            .filter(|(_, slot)| slot.turn.try_lock().is_err());
        let mut ports: Vec<_> = open.map(|(port, _)| *port).collect();
        ports.sort_by_key(|port| (port.number, port.is_udp));
        ports
    }

    fn slots(&self) -> MutexGuard<'_, HashMap<ServerPort, Arc<Slot>>> {
        lock(&self.0)
    }
}

impl Tenancy {
    /// Waits until the port is asked for again.
    pub async fn superseded(&mut self) {
        let is_later = |&requests: &u64| requests > self.number;
        self.requests.wait_for(is_later).await.ok();
    }
}
