//! A UDP port that leads to one destination behind the tunnel: the client's for `--forward-udp`, and
//! the server's for `--publish`.

use std::{
    convert::Infallible,
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
};

use tokio::{net::UdpSocket, sync::Semaphore};

use super::{
    Batch, Meter, Opened, Switch, Way, keep_sweeping,
    message::{Kind, Message, Peer},
    nat::Nat,
    socket,
};
use crate::relay::Framing;

/// The sockets that one published port may take at the client. Visitors' addresses can be forged.
const MAX_VISITORS: usize = 256;
/// Stands for a published port's destination, which is the client's affair alone.
const UNTOLD: Peer = Peer::Address(SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0));

struct Forward(Arc<UdpSocket>);

impl Way for Forward {
    fn answer(&self, inner: SocketAddr, _: SocketAddr, message: &Message<'_>, batch: &mut Batch) {
        batch.push(&self.0, message.payload, inner);
    }
}

pub async fn serve(switch: &Switch, socket: UdpSocket, to: Peer) -> Infallible {
    // What arrives meanwhile waits in the socket.
    switch.has_route().await;
    let way = Arc::new(Forward(socket.into()));
    let send = |inner, payload: &[u8]| {
        switch.send(
            &way,
            inner,
            &Message::new(Kind::Connected, to.clone(), payload),
        );
    };
    socket::for_each(&way.0, send).await
}

/// The server's end of a published port, for as long as its channel lasts.
pub async fn publish(
    opened: Opened<impl Framing>,
    socket: UdpSocket,
    meter: Arc<Meter>,
) -> io::Error {
    let switch = Switch::new(meter);
    tokio::select! {
        error = switch.carry(opened) => error,
        never = serve(&switch, socket, UNTOLD) => match never {},
        never = switch.maintain() => match never {},
    }
}

/// The client's end. Every datagram goes to `to`, whatever the server has written in it.
pub async fn lead_to(opened: Opened<impl Framing>, to: Peer, meter: Arc<Meter>) -> io::Error {
    let conduit = opened.conduit.clone();
    let answer = move |flow, message: Message<'_>| {
        if message.note.is_none() {
            conduit.send(
                flow,
                Message {
                    peer: UNTOLD,
                    ..message
                }
                .encode(),
            );
        }
    };
    let sockets = Arc::new(Semaphore::new(MAX_VISITORS));
    let nat = Nat::new(Arc::new(|_| true), answer, sockets, meter);
    let deliver = |flow, bytes: &[u8], batch: &mut Batch| {
        if let Some(Message { payload, .. }) = Message::decode(bytes) {
            nat.send(
                flow,
                &Message::new(Kind::Connected, to.clone(), payload),
                batch,
            );
        }
    };
    tokio::select! {
        error = opened.run(deliver) => error,
        never = keep_sweeping(|| nat.sweep()) => match never {},
    }
}
