//! The server's side of `--publish`: ports that are open for one account, and who waits behind them.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use bytes::Bytes;
use tokio::{
    net::{TcpListener, UdpSocket},
    sync::{OwnedMutexGuard, mpsc, watch},
};

use crate::{
    net::{Port, retry_accept, tcp},
    relay::{Datagrams, Socket},
};

/// Sources can be forged, so one UDP port gets no more flows than this.
const MAX_UDP_PEERS: usize = 256;
/// The datagrams that wait for one peer's flow.
const MAX_WAITING: usize = 64;

#[derive(Default)]
pub struct Published(Mutex<HashMap<Port, Arc<Slot>>>);

#[derive(Default)]
struct Slot {
    /// How often it was asked for.
    requests: watch::Sender<u64>,
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// An open port.
pub struct Tenancy {
    listener: Listener,
    requests: watch::Receiver<u64>,
    number: u64,
    // Dropped after the listener, so that the next tenant can bind.
    _turn: OwnedMutexGuard<()>,
}

enum Listener {
    Tcp(TcpListener),
    Udp(Arc<UdpSocket>),
}

/// Somebody from outside.
pub enum Visitor {
    Tcp(Socket),
    Udp(Datagrams),
}

impl Published {
    /// Takes the port from whichever of the account's channels has it: a client that restarted
    /// cannot close its old one.
    pub async fn open(&self, ip: IpAddr, port: Port) -> io::Result<Tenancy> {
        let slot = self.slots().entry(port).or_default().clone();
        let mut number = 0;
        slot.requests.send_modify(|requests| {
            *requests += 1;
            number = *requests;
        });
        let turn = slot.turn.clone().lock_owned().await;
        let address = SocketAddr::new(ip, port.number.get());
        let listener = match port.is_udp {
            true => Listener::Udp(UdpSocket::bind(address).await?.into()),
            false => Listener::Tcp(tcp::listen(address)?),
        };
        Ok(Tenancy {
            listener,
            requests: slot.requests.subscribe(),
            number,
            _turn: turn,
        })
    }

    pub fn ports(&self) -> Vec<Port> {
        let slots = self.slots();
        let open = slots
            .iter()
            .filter(|(_, slot)| slot.turn.try_lock().is_err());
        let mut ports: Vec<_> = open.map(|(port, _)| *port).collect();
        ports.sort_by_key(|port| (port.number, port.is_udp));
        ports
    }

    fn slots(&self) -> MutexGuard<'_, HashMap<Port, Arc<Slot>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Tenancy {
    /// Passes on each visitor, until the port is asked for again.
    pub async fn serve(mut self, arrive: impl Fn(Visitor)) {
        let accept = async {
            match &self.listener {
                Listener::Tcp(listener) => loop {
                    let (stream, _) = retry_accept(|| listener.accept()).await;
                    arrive(Visitor::Tcp(Socket::new(stream)));
                },
                Listener::Udp(socket) => sort_by_peer(socket, &arrive).await,
            }
        };
        tokio::select! {
            never = accept => match never {},
            _ = self.requests.wait_for(|&requests| requests > self.number) => {}
        }
    }
}

async fn sort_by_peer(socket: &Arc<UdpSocket>, arrive: &impl Fn(Visitor)) -> Infallible {
    let mut peers = HashMap::<SocketAddr, mpsc::Sender<Bytes>>::new();
    let mut buffer = vec![0; u16::MAX.into()];
    loop {
        let Ok((len, from)) = socket.recv_from(&mut buffer).await else {
            continue;
        };
        if peers.get(&from).is_none_or(mpsc::Sender::is_closed) {
            peers.retain(|_, peer| !peer.is_closed());
            if peers.len() == MAX_UDP_PEERS {
                continue;
            }
            let (sender, inbox) = mpsc::channel(MAX_WAITING);
            peers.insert(from, sender);
            arrive(Visitor::Udp(Datagrams::new(
                socket.clone(),
                from,
                Some(inbox),
            )));
        }
        peers[&from]
            .try_send(Bytes::copy_from_slice(&buffer[..len]))
            .ok();
    }
}
