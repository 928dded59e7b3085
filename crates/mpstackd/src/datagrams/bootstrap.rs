//! The lookups that the tunnel needs in order to come up.
//!
//! The host's resolver, or a Pi-hole on the LAN, finds the server's name by asking others, and the
//! transparent modes take those questions. While no server carries datagrams, the ones that lead to that
//! name go out over every link. No other does, so this needs no knowledge of the resolver and leaks nothing.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use mpstack::Stack;
use simple_dns::{Name, Packet, PacketFlag, RCODE, rdata::RData};
use tokio::sync::watch;

use super::{
    Batch, Way,
    message::{Kind, Message, Peer},
};
use crate::{
    bypass::is_within,
    fair::{Owner, Quota},
    lock, net,
    tunnel::Servers,
};

/// Enough for the name servers of the root, a top-level domain and a few providers.
const MAX_LEARNT: usize = 256;
const MAX_QUESTIONS: usize = 64;

pub struct Bootstrap {
    stack: Stack,
    servers: watch::Receiver<Servers>,
    /// The aliases and name servers that answers have named, which a recursive resolver asks for next.
    learnt: Mutex<VecDeque<String>>,
    questions: Quota,
}

impl Bootstrap {
    pub fn new(stack: Stack, servers: watch::Receiver<Servers>) -> Arc<Self> {
        Arc::new(Self {
            stack,
            servers,
            learnt: Mutex::default(),
            questions: Quota::new(MAX_QUESTIONS),
        })
    }

    /// Returns whether it has dealt with the message. If the others are `blocked` they fail at once,
    /// since a resolver that hears nothing stops asking its servers for minutes.
    pub fn answer(
        self: &Arc<Self>,
        way: &Arc<dyn Way>,
        inner: SocketAddr,
        message: &Message<'_>,
        is_blocked: bool,
    ) -> bool {
        let (Peer::Address(to), true) =
            (&message.peer, message.is_lookup() && way.is_transparent())
        else {
            return false;
        };
        let (way, to) = (way.clone(), *to);
        let reply = move |answer: &[u8]| {
            let answer = Message::new(Kind::Udp, Peer::Address(to), answer);
            way.answer(inner, to, &answer, &mut Batch::default());
        };
        let query = Packet::parse(message.payload).ok();
        let Some(query) =
            query.filter(|it| it.questions.len() == 1 && !it.has_flags(PacketFlag::RESPONSE))
        else {
            return false;
        };
        if !self.is_needed(&text(&query.questions[0].qname)) {
            let failure = is_blocked.then(|| failure(query)).flatten();
            return failure.map(|bytes| reply(&bytes)).is_some();
        }
        let place = self.questions.displace(Owner::local(message.device));
        let (this, query) = (self.clone(), message.payload.to_vec());
        tokio::spawn(async move {
            if let Ok(Some(answer)) = place
                .hold(net::ask_over_every_link(&this.stack, to, &query))
                .await
            {
                this.learn(&answer);
                reply(&answer);
            }
        });
        true
    }

    /// Whether it is a needed name or a domain above one, for which resolvers ask first (RFC 9156).
    fn is_needed(&self, asked: &str) -> bool {
        let servers = self.servers.borrow();
        let named = servers
            .reports
            .iter()
            .map(|it| &it.server)
            .filter(|it| it.literal().is_none());
        let mut needed =
            Vec::from_iter(named.map(|it| it.host().trim_end_matches('.').to_ascii_lowercase()));
        if !needed.is_empty() {
            needed.extend(lock(&self.learnt).iter().cloned());
        }
        needed
            .iter()
            .any(|name| is_within(name, asked.trim_start_matches("_.")))
    }

    fn learn(&self, answer: &[u8]) {
        let Ok(answer) = Packet::parse(answer) else {
            return;
        };
        let mut learnt = lock(&self.learnt);
        for record in answer.answers.iter().chain(&answer.name_servers) {
            let name = match &record.rdata {
                RData::CNAME(alias) => text(&alias.0),
                RData::NS(server) => text(&server.0),
                _ => continue,
            };
            learnt.retain(|known| *known != name);
            learnt.push_front(name);
        }
        learnt.truncate(MAX_LEARNT);
    }
}

fn text(name: &Name<'_>) -> String {
    name.to_string().to_ascii_lowercase()
}

fn failure(query: Packet<'_>) -> Option<Vec<u8>> {
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_AVAILABLE);
    *reply.rcode_mut() = RCODE::ServerFailure;
    reply.questions = query.questions;
    reply.build_bytes_vec().ok()
}
