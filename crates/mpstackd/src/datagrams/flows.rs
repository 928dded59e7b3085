//! The flows of a client's ways in, and the numbers under which they travel.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex, Weak},
};

use tokio::time::Instant;

use super::{
    MAX_FLOWS, Meter, Way,
    message::{Kind, Message, PUBLISHED},
    meter::Counted,
    token_bucket::Budgets,
};
use crate::{
    fair::{Device, Owner, Table},
    lock,
    tunnel::ServerId,
};

/// New flows a second from one device. Each is served ahead of bulk traffic, and costs the server a
/// socket.
const NEW_FLOWS: u32 = 500;
const MAX_RETURNED: usize = 16;

pub struct Flows {
    /// By the way's address, whether it is a ping, and the inner end.
    table: Table<(usize, bool, SocketAddr), Arc<Flow>>,
    by_number: HashMap<u32, Weak<Flow>>,
    last_number: u32,
    budgets: Budgets,
    meter: Arc<Meter>,
}

pub struct Flow {
    pub number: u32,
    pub way: Weak<dyn Way>,
    pub is_ping: bool,
    pub inner: SocketAddr,
    pub device: Device,
    pub state: Mutex<FlowState>,
    _counted: Counted,
}

#[derive(Default)]
pub struct FlowState {
    /// The server that gives it its outside address.
    pub server: Option<ServerId>,
    /// It is more than lookups or pings, whose answers come at once or never.
    pub may_be_called: bool,
    pub sent_at: Option<Instant>,
    /// Its way outside the tunnel, if it has needed one.
    pub race: Option<Race>,
    /// The latest of the server's own ports that it has returned datagrams for.
    returned: Vec<SocketAddr>,
}

/// A flow's choice of link outside the tunnel.
pub struct Race {
    /// The first is in use. Once it has answered, it is the only one.
    pub routes: Vec<crate::net::Route>,
    pub is_ipv4: bool,
    pub answered_at: Option<Instant>,
}

impl Flows {
    pub fn new(meter: Arc<Meter>) -> Self {
        Self {
            table: Table::new(MAX_FLOWS),
            by_number: HashMap::new(),
            last_number: 0,
            budgets: Budgets::new(NEW_FLOWS),
            meter,
        }
    }

    /// The message's flow. `None` if it would be new and its device opens too many.
    pub fn of(
        &mut self,
        way: Weak<dyn Way>,
        inner: SocketAddr,
        message: &Message<'_>,
    ) -> Option<Arc<Flow>> {
        let is_ping = message.kind == Kind::Ping;
        let key = (way.as_ptr().addr(), is_ping, inner);
        if let Some(flow) = self.table.renew(&key, message.lifetime()) {
            return Some(flow.clone());
        }
        let owner = Owner::local(message.device);
        if !self.budgets.spend(owner, 1) {
            return None;
        }
        self.last_number = (self.last_number + 1) % PUBLISHED;
        let flow = Arc::new(Flow {
            number: self.last_number,
            way,
            is_ping,
            inner,
            device: message.device,
            state: Mutex::default(),
            _counted: self.meter.count_flow(),
        });
        // Forged sources each have a budget, and so can outrun the sweep.
        if self.by_number.len() >= 2 * MAX_FLOWS {
            self.by_number.retain(|_, flow| flow.strong_count() > 0);
        }
        self.by_number.insert(flow.number, Arc::downgrade(&flow));
        Some(
            self.table
                .insert(owner, key, message.lifetime(), flow)
                .clone(),
        )
    }

    pub fn numbered(&self, number: u32) -> Option<Arc<Flow>> {
        self.by_number.get(&number)?.upgrade()
    }

    pub fn any(&self, holds: impl Fn(&FlowState) -> bool) -> bool {
        self.table.values().any(|flow| holds(&lock(&flow.state)))
    }

    pub fn sweep(&mut self) {
        self.table.sweep(|_, flow| flow.way.strong_count() > 0);
        self.by_number.retain(|_, flow| flow.strong_count() > 0);
        self.budgets.sweep();
    }
}

impl FlowState {
    pub fn was_returned(&self, to: SocketAddr) -> bool {
        self.returned.contains(&to)
    }

    pub fn note_returned(&mut self, to: SocketAddr) {
        self.returned.retain(|&other| other != to);
        self.returned.insert(0, to);
        self.returned.truncate(MAX_RETURNED);
    }
}
