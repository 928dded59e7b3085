//! The UDP and ping of the transparent modes.

use std::{net::SocketAddr, sync::Arc};

use mpstack::{Captured, IcmpError, Interceptor, Protocol, Verdict};

use super::{lookups::Lookups, send_inward, visitors};
use crate::{
    bypass::Sorter,
    datagrams::{
        Batch, Way,
        message::{Kind, Message, Note, Peer},
    },
    ingress::Exit,
};

/// A hop limit up to this is passed on, for traceroute, which tries up to 30. Other packets start
/// at 64 or more.
const MAX_TRACED: u8 = 32;

impl Way for Interceptor {
    fn answer(&self, inner: SocketAddr, outer: SocketAddr, message: &Message<'_>, _: &mut Batch) {
        let protocol = match message.kind {
            Kind::Ping => Protocol::Ping,
            _ => Protocol::Udp,
        };
        let mut datagram = Captured::new(protocol, inner, outer, message.payload);
        datagram.error = match message.note {
            None => None,
            Some(Note::Error(error)) => Some(error),
            Some(Note::TooBig(mtu)) => Some(IcmpError::too_big(outer.ip(), mtu)),
            Some(_) => return,
        };
        send_inward(self, datagram);
    }

    fn is_transparent(&self) -> bool {
        true
    }

    fn present(&self, visitor: SocketAddr, target: SocketAddr) -> SocketAddr {
        visitors::present(self, visitor, target)
    }
}

pub async fn serve(exit: Arc<Exit>, interceptor: Arc<Interceptor>) {
    let (switch, lookups) = (&exit.datagrams, Lookups::new(&exit, &interceptor));
    let mut sorter = Sorter::default();
    let take = |mut got: Captured<'_>| {
        let kind = match got.protocol {
            Protocol::Ping => Kind::Ping,
            _ => Kind::Udp,
        };
        let message = Message {
            note: (got.hop_limit <= MAX_TRACED).then_some(Note::HopLimit(got.hop_limit)),
            dont_fragment: got.dont_fragment,
            ..Message::new(kind, Peer::Address(got.outer), got.payload)
        };
        let send = |payload: &[u8], is_bypassed| {
            let message = Message {
                payload,
                peer: message.peer.clone(),
                ..message
            };
            match is_bypassed {
                true => switch.send_directly(interceptor.clone(), got.inner, &message),
                false => switch.send(&interceptor, got.inner, &message),
            }
        };
        match super::verdict(&exit, &interceptor, got.ends()) {
            Verdict::Take if exit.bypass.has_domains() && !message.is_lookup() => {
                sorter.sort(&exit.bypass, (got.inner, got.outer), got.payload, send);
            }
            Verdict::Take => switch.send(&interceptor, got.inner, &message),
            _ if switch.answer_visitor(got.inner, &message) => {}
            Verdict::Refuse => {
                got.error = Some(IcmpError::port_unreachable(got.outer.ip()));
                send_inward(&interceptor, got);
            }
            _ if message.is_lookup() && lookups.take(got) => {}
            _ => switch.send_directly(interceptor.clone(), got.inner, &message),
        }
    };
    // It ends with the stack, whose failure ends the daemon.
    interceptor.for_each_datagram(take).await;
}
