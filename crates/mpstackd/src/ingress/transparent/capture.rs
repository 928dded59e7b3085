//! The UDP and ping of the transparent modes.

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
        match message.note {
            None => {}
            Some(Note::Error(error)) => datagram.error = Some(error),
            Some(_) => return,
        }
        if let Err(error) = self.answer(datagram) {
            debug!("cannot pass on a datagram from {outer} to {inner}: {error}");
        }
    }

    fn is_transparent(&self) -> bool {
        true
    }
}

pub async fn serve(capture: &Arc<Capture>, origin: Origin, switch: &Switch) {
    let send = |got: Captured<'_>| {
        // Until the rules follow, what we send directly is captured again.
        if origin == Origin::Lan || switch.state() != Some("direct") {
            let kind = match got.protocol {
                Protocol::Ping => Kind::Ping,
                _ => Kind::Udp,
            };
            let message = Message {
                note: (got.hop_limit <= MAX_TRACED).then_some(Note::HopLimit(got.hop_limit)),
                ..Message::new(kind, Peer::Address(got.outer), got.payload)
            };
            switch.send(capture, got.inner, &message);
        }
    };
    let cause = capture.for_each(send).await;
    error!("datagrams are not captured any more: {cause}");
}
