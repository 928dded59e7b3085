//! DNS queries that are not for the tunnel, such as those of the router's own resolver.
//!
//! One silent link must not leave the house without names. So if the name server does not answer by
//! the host's route, it is asked over the other links. A modem's or a provider's name server cannot
//! be reached that way, so a recursive query then goes to the server's resolver and the other modems.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use mpstack::{Captured, Interceptor};
use simple_dns::{OPCODE, Packet, PacketFlag, RCODE, header_buffer};
use socket2::{Domain, Socket, Type};
use tokio::{
    net::UdpSocket,
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until, timeout_at},
};

use super::send_inward;
use crate::{
    datagrams::{
        Batch, Way,
        message::{Kind, Message, OWN_NAME_SERVER, Peer},
    },
    fair::{Owner, Quota},
    ingress::Exit,
    net::Route,
};

/// Most recursive lookups take less.
const HEAD_START: Duration = Duration::from_millis(400);
/// Over a link that is not known to work: time for a modem to answer for its own names.
const SHORT_HEAD_START: Duration = Duration::from_millis(30);
/// The C library asks again after this.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_QUERIES: usize = 512;
/// RFC 6891 6.2.5.
const MAX_REPLY: usize = 4096;

pub struct Lookups {
    exit: Arc<Exit>,
    interceptor: Arc<Interceptor>,
    queries: Quota,
}

/// One query, and those who have been asked it.
struct Lookup {
    exit: Arc<Exit>,
    query: Arc<[u8]>,
    attempts: JoinSet<(Asked, Option<Vec<u8>>)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Asked {
    AsAddressed,
    OverAnotherLink,
    /// Another name server, which lacks the private names of the one that was meant.
    Substitute,
}

/// Gets the answer of the server's resolver.
struct Mailbox(mpsc::Sender<Vec<u8>>);

impl Way for Mailbox {
    fn answer(&self, _: SocketAddr, _: SocketAddr, message: &Message<'_>, _: &mut Batch) {
        self.0.try_send(message.payload.into()).ok();
    }
}

impl Lookups {
    pub fn new(exit: &Arc<Exit>, interceptor: &Arc<Interceptor>) -> Self {
        Self {
            exit: exit.clone(),
            interceptor: interceptor.clone(),
            queries: Quota::new(MAX_QUERIES),
        }
    }

    /// Returns whether it is a query, which is then dealt with.
    pub fn take(&self, got: Captured<'_>) -> bool {
        let is_query = |it: &Packet<'_>| {
            it.opcode() == OPCODE::StandardQuery && !it.has_flags(PacketFlag::RESPONSE)
        };
        let Some(query) = Packet::parse(got.payload).ok().filter(is_query) else {
            return false;
        };
        let is_recursive = query.has_flags(PacketFlag::RECURSION_DESIRED);
        let lookup = Lookup {
            exit: self.exit.clone(),
            query: got.payload.into(),
            attempts: JoinSet::new(),
        };
        let place = (self.queries).displace(Owner::local(self.exit.devices.at(got.inner.ip())));
        let (flow, interceptor) = (got.with_payload(&[]), self.interceptor.clone());
        tokio::spawn(async move {
            let answer = lookup.run(flow.inner, flow.outer, is_recursive);
            if let Ok(Some(answer)) = place.hold(answer).await {
                send_inward(&interceptor, flow.with_payload(&answer));
            }
        });
        true
    }
}

impl Lookup {
    async fn run(
        mut self,
        from: SocketAddr,
        to: SocketAddr,
        is_recursive: bool,
    ) -> Option<Vec<u8>> {
        let (ordinary, others) = self.exit.shared.links.around(to.ip());
        let (start, works) = (Instant::now(), self.exit.shared.links.works(&ordinary));
        let soon = start + if works { HEAD_START } else { SHORT_HEAD_START };
        self.ask(Asked::AsAddressed, start, &ordinary, to);
        for route in others.iter().filter(|_| !ordinary.is_specific()) {
            self.ask(Asked::OverAnotherLink, soon, route, to);
        }
        let late = soon + HEAD_START * u32::from(!ordinary.is_specific());
        if is_recursive && !others.is_empty() {
            self.ask_server(late, from);
            for route in &others {
                let modem = route.gateway().map(|ip| (ip, to.port()).into());
                modem.inspect(|&modem| self.ask(Asked::Substitute, late, route, modem));
            }
        }

        // The best answer so far that another may yet improve on.
        let (mut fallback, mut deadline) = (None, start + TIMEOUT);
        while let Ok(Some(Ok((asked, reply)))) =
            timeout_at(deadline, self.attempts.join_next()).await
        {
            let Some(reply) = reply.filter(|it| it.get(..2) == self.query.get(..2)) else {
                continue;
            };
            let has_records = header_buffer::answers(&reply).is_ok_and(|count| count > 0);
            match (asked, header_buffer::rcode(&reply)) {
                (Asked::Substitute, Ok(RCODE::NoError | RCODE::NameError)) if !has_records => {
                    fallback = Some(reply);
                }
                (_, Ok(RCODE::NoError | RCODE::NameError)) => return Some(reply),
                // A modem without a line refuses or fails. Otherwise a failure may be DNSSEC's.
                (Asked::AsAddressed, Ok(code))
                    if code == RCODE::Refused || (code == RCODE::ServerFailure && !works) =>
                {
                    fallback = fallback.or(Some(reply));
                }
                (Asked::AsAddressed, _) => return Some(reply),
                _ => continue,
            }
            deadline = deadline.min(Instant::now().max(late) + HEAD_START);
        }
        fallback
    }

    fn ask(&mut self, asked: Asked, at: Instant, route: &Route, to: SocketAddr) {
        let (query, interface) = (self.query.clone(), route.interface().map(String::from));
        let exchange = async move {
            if at > Instant::now() {
                sleep_until(at).await;
            }
            let socket = Socket::new(Domain::for_address(to), Type::DGRAM.nonblocking(), None)?;
            mpstack::host::exempt(&socket, interface.as_deref())?;
            socket.connect(&to.into())?;
            socket.send(&query)?;
            let mut reply = Vec::with_capacity(MAX_REPLY);
            let socket = UdpSocket::from_std(socket.into())?;
            socket.recv_buf(&mut reply).await.map(|_| reply)
        };
        self.attempts
            .spawn(async move { (asked, exchange.await.ok()) });
    }

    fn ask_server(&mut self, at: Instant, from: SocketAddr) {
        let (switch, query) = (self.exit.datagrams.clone(), self.query.clone());
        let exchange = async move {
            sleep_until(at).await;
            switch.state().filter(|&it| matches!(it, "udp" | "tcp"))?;
            let (sender, mut answers) = mpsc::channel(1);
            let mailbox = Arc::new(Mailbox(sender));
            let query = Message::new(Kind::Udp, Peer::Address(OWN_NAME_SERVER), &query);
            switch.send(&mailbox, from, &query);
            answers.recv().await
        };
        (self.attempts).spawn(async move { (Asked::Substitute, exchange.await) });
    }
}
