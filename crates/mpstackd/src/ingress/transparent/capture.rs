//! `--datagrams on`: the UDP and ping of the transparent modes.

use std::{net::SocketAddr, sync::Arc};

use mpstack::{Capture, Captured, Protocol};
use tracing::{debug, error};

use super::policy::Origin;
use crate::datagrams::{
    Batch, Switch, Way,
    message::{Kind, Message, Note, Peer},
};

/// A hop limit up to this is passed on, for traceroute, which tries up to 30. Other packets start
/// at 64 or more.
const MAX_TRACED: u8 = 32;

impl Way for Capture {
    fn answer(&self, inner: SocketAddr, outer: SocketAddr, message: &Message<'_>, _: &mut Batch) {
        let protocol = if message.kind == Kind::Ping {
            Protocol::Ping
        } else {
            Protocol::Udp
        };
        let mut datagram = Captured::new(protocol, inner, outer, message.payload);
        if let Some(Note::Error(error)) = message.note {
            datagram.error = Some(error);
        }
        if let Err(error) = self.answer(datagram) {
            debug!("cannot pass on a datagram from {outer} to {inner}: {error}");
        }
    }

    fn takes_errors(&self) -> bool {
        true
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
                note: (got.hop_limit <= MAX_TRACED).then_some(Note::HopLimit(got.hop_limit)),
            };
            switch.send(capture, got.inner, &message);
        }
    };
    let cause = capture.for_each(send).await;
    error!("datagrams are not captured any more: {cause}");
}
