//! `--forward-udp`: a local UDP port that leads to one destination behind the tunnel.

use std::{net::SocketAddr, sync::Arc};

use tokio::net::UdpSocket;

use crate::datagrams::{
    self, Switch, Way,
    message::{Kind, Message, Peer},
};

struct Forward(UdpSocket);

impl Way for Forward {
    fn answer(&self, inner: SocketAddr, _: Kind, _: SocketAddr, payload: &[u8]) {
        datagrams::send_to(&self.0, payload, inner);
    }
}

pub async fn serve(switch: Arc<Switch>, socket: UdpSocket, to: Peer) {
    // What arrives meanwhile waits in the socket.
    switch.has_route().await;
    let way = Arc::new(Forward(socket));
    let send = |inner, payload: &[u8]| {
        let (kind, peer) = (Kind::Connected, to.clone());
        switch.send(
            &way,
            inner,
            &Message {
                kind,
                peer,
                payload,
            },
        );
    };
    datagrams::for_each(&way.0, send).await;
}
