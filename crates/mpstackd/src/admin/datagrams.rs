//! The datagrams' part of the status.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    datagrams::{Reading, Switch},
    shared::Shared,
};

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct DatagramStatus {
    /// At a client, how they travel.
    pub state: Option<String>,
    pub flows: usize,
    pub counts: BTreeMap<String, u64>,
    /// How long datagrams have waited for earlier ones, all together.
    pub reorder_wait_s: f64,
    /// All of this in a line, for people.
    pub summary: String,
}

impl DatagramStatus {
    /// `None` at a client that has no use for them.
    pub fn of(shared: &Shared, switch: Option<&Switch>) -> Option<Self> {
        let state = match switch {
            Some(switch) => Some(switch.state()?),
            None => None,
        };
        let Reading {
            flows,
            counts,
            held_for,
        } = shared.datagrams.read();
        let rejected = shared.stack.datagram_rejections();
        let rejected = [
            ("forged", rejected.forged),
            ("replayed", rejected.replayed),
            ("truncated", rejected.truncated),
        ];
        let counts = counts.into_iter().chain(rejected);
        let counts: BTreeMap<_, _> = counts
            .map(|(name, count)| (name.to_owned(), count))
            .collect();

        let way = match state {
            None => "",
            Some("udp") => "bonded, ",
            Some("tcp") => "inside TCP as UDP passes on no link, ",
            Some("direct") => "direct, outside the tunnel, ",
            Some("declined") => "blocked, as the server takes none, ",
            Some(_) => "no server, ",
        };
        let [sent, received, lost, stale, copies, held] =
            ["sent", "received", "lost", "stale", "copies", "held"].map(|name| counts[name]);
        let wait_ms = held_for.as_secs_f64() * 1e3 / held.max(1) as f64;
        Some(Self {
            state: state.map(String::from),
            flows,
            summary: format!(
                "{way}{flows} flows, {sent} sent, {received} received, {lost} lost, {stale} stale, \
                 {copies} copies, {held} held for order ({wait_ms:.1} ms each)"
            ),
            counts,
            reorder_wait_s: held_for.as_secs_f64(),
        })
    }
}
