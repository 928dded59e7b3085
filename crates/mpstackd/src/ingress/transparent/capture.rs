//! `--datagrams on`: the UDP and ping of the transparent modes.

use std::{net::SocketAddr, sync::Arc};

use mpstack::{Capture, Captured, Protocol};
use tracing::{debug, error};

use super::policy::Origin;
use crate::datagrams::{
    Switch, Way,
    message::{Kind, Message, Peer},
};

impl Way for Capture {
    fn answer(&self, inner: SocketAddr, kind: Kind, from: SocketAddr, payload: &[u8]) {
        let protocol = if kind == Kind::Ping {
            Protocol::Ping
        } else {
            Protocol::Udp
        };
        if let Err(error) = self.answer(Captured::new(protocol, inner, from, payload)) {
            debug!("cannot pass on a datagram from {from} to {inner}: {error}");
        }
    }
}

pub async fn serve(capture: &Arc<Capture>, origin: Origin, switch: &Switch) {
    let send = |got: Captured<'_>| {
        // Until the rules follow, what we send directly is captured again.
        if origin == Origin::Lan || !switch.is_direct() {
            let message = Message {
                kind: if got.protocol == Protocol::Ping {
                    Kind::Ping
                } else {
                    Kind::Open
                },
                peer: Peer::Address(got.outer),
                payload: got.payload,
            };
            switch.send(capture, got.inner, &message);
        }
    };
    let cause = capture.for_each(send).await;
    error!("datagrams are not captured any more: {cause}");
}
