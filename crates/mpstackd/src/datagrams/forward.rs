//! `--forward-udp`: a UDP port that leads to one destination behind the tunnel.

use std::{
    collections::HashMap,
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use tokio::net::UdpSocket;

use super::{
    Batch, Switch, Way,
    message::{Kind, Message, Peer},
    socket::{self, Ends},
};

/// All of 127.0.0.0/8 is local.
const MAX_LOCAL_ADDRESSES: usize = 256;

/// The port at one of this host's addresses.
struct Forward {
    socket: Arc<UdpSocket>,
    local: Option<IpAddr>,
}

impl Way for Forward {
    fn answer(&self, peer: SocketAddr, _: SocketAddr, message: &Message<'_>, batch: &mut Batch) {
        if message.kind == Kind::Udp {
            let local = self.local;
            batch.push(&self.socket, message.payload, Ends { peer, local });
        }
    }
}

pub async fn serve(switch: &Switch, socket: UdpSocket, to: Peer) -> Infallible {
    // What arrives meanwhile waits in the socket.
    switch.has_route().await;
    let (socket, mut ways) = (Arc::new(socket), HashMap::new());
    let send = |Ends { peer, local }, payload: &[u8]| {
        let has_room = ways.len() < MAX_LOCAL_ADDRESSES || ways.contains_key(&local);
        let local = local.filter(|_| has_room);
        let new = || {
            Arc::new(Forward {
                socket: socket.clone(),
                local,
            })
        };
        let way = ways.entry(local).or_insert_with(new);
        switch.send(way, peer, &Message::new(Kind::Udp, to.clone(), payload));
    };
    socket::for_each(&socket, send).await
}
