//! Many flows at once through the clients' tunnels. The work for each packet does not grow with
//! their number.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use anyhow::Result;
use mpstack_sim::{Network, Side, Socket};

use super::{
    Setup,
    calls::Calls,
    fetch::REQUEST_BYTES,
    setup::{ENDLESS, wait_for_joins},
    tunnel::Tunnel,
};
use crate::scenario::{Load, Workload};

/// What a flow does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// An endless transfer of this client's.
    Bulk { client: u8, upload: bool },
    /// One request and its answer.
    Fetch,
    /// Exchanges on a connection that stays open.
    Chat,
}

pub(super) struct Flow {
    pub kind: Kind,
    /// The end that reads the data, and how much it had read at the last look.
    reader: Socket,
    seen: u64,
    /// Where the unanswered request ends in the client's stream, and the size that it asks for.
    request: Option<(u64, u64)>,
    /// Where the awaited answer ends in the server's stream.
    answer_end: Option<u64>,
    pub asked_at: Duration,
    read_at: Duration,
    /// These two count from [`Flows::start_timing`].
    pub bytes: u64,
    longest_stall: Duration,
}

/// An exchange that has ended.
pub(super) struct Answer {
    pub socket: Socket,
    pub kind: Kind,
    pub asked_at: Duration,
}

/// The open flows of all clients. A flow is identified by its connection's socket at the client.
pub(super) struct Flows {
    tunnels: Vec<Tunnel>,
    flows: BTreeMap<Socket, Flow>,
    declare: bool,
    answers: VecDeque<Answer>,
    pub fetched_bytes: u64,
    pub calls: Calls,
}

impl Flow {
    /// Whether an answer is awaited.
    pub fn is_waiting(&self) -> bool {
        self.answer_end.is_some()
    }

    /// The longest time without a byte, the one that lasts until `now` included.
    pub fn longest_stall(&self, now: Duration) -> Duration {
        self.longest_stall.max(now - self.read_at)
    }
}

impl Flows {
    /// Opens every client's tunnel, and waits until it is warm.
    pub fn connect(net: &mut Network, setup: &Setup) -> Result<Self> {
        let clients = 0..=setup.scenario.clients.len() as u8;
        let tunnels = clients.map(|client| Tunnel::open(net, setup, client));
        let tunnels = tunnels.collect::<Result<Vec<_>>>()?;
        if matches!(&setup.workload, Workload::Household(household) if household.has_datagrams()) {
            match setup.only_path {
                Some(path) => net.open_plain_udp(path),
                None => {
                    tunnels[0].open_datagrams(net);
                    // A daemon's session has long since measured its paths.
                    let rtts = setup.scenario.paths.iter().map(|path| path.rtt_ms);
                    net.run_for(Duration::from_secs_f64(
                        1.0 + 4e-3 * rtts.fold(0.0, f64::max),
                    ))?;
                }
            }
        }
        for socket in tunnels.iter().flat_map(Tunnel::pooled) {
            wait_for_joins(net, socket)?;
        }
        Ok(Self {
            tunnels,
            flows: BTreeMap::new(),
            declare: setup.declare,
            answers: VecDeque::new(),
            fetched_bytes: 0,
            calls: Calls::default(),
        })
    }

    /// Gives a new flow a connection.
    pub fn open(&mut self, net: &mut Network, kind: Kind) -> Result<Socket> {
        let (client, reads_at) = match kind {
            Kind::Bulk { client, upload } if upload => (client, Side::Server),
            Kind::Bulk { client, .. } => (client, Side::Client),
            Kind::Fetch | Kind::Chat => (0, Side::Client),
        };
        let socket = self.tunnels[usize::from(client)].take(net)?;
        let reader = socket.at(reads_at);
        let flow = Flow {
            kind,
            reader,
            seen: net.status(reader).received,
            request: None,
            answer_end: None,
            asked_at: net.now(),
            read_at: net.now(),
            bytes: 0,
            longest_stall: Duration::ZERO,
        };
        self.flows.insert(socket, flow);
        Ok(socket)
    }

    /// Starts a client's endless transfers.
    pub fn start_load(&mut self, net: &mut Network, client: u8, load: Load) -> Result<()> {
        for upload in [false, true] {
            for _ in 0..load.flows(upload) {
                let socket = self.open(net, Kind::Bulk { client, upload })?;
                match upload {
                    true => net.send(socket, ENDLESS),
                    false => self.ask(net, socket, REQUEST_BYTES, ENDLESS),
                }
            }
        }
        Ok(())
    }

    /// Fetches an object as a new flow.
    pub fn fetch(&mut self, net: &mut Network, size: u64) -> Result<()> {
        let socket = self.open(net, Kind::Fetch)?;
        self.ask(net, socket, REQUEST_BYTES, size);
        Ok(())
    }

    /// Sends a request, which the server answers once it has all of it.
    pub fn ask(&mut self, net: &mut Network, socket: Socket, request: u64, answer: u64) {
        let flow = self.flows.get_mut(&socket).expect("the flow is open");
        net.send(socket, request);
        flow.request = Some((net.status(socket).queued, answer));
        flow.answer_end = Some(net.status(socket.peer()).queued + answer);
        flow.asked_at = net.now();
    }

    /// Runs until an exchange ends or the network's time is `until`.
    pub fn next_answer(&mut self, net: &mut Network, until: Duration) -> Result<Option<Answer>> {
        let mut served = Ok(());
        if self.answers.is_empty() {
            net.run_for_or_until(until.saturating_sub(net.now()), |net| {
                while let Some(socket) = net.next_changed() {
                    self.serve(net, socket);
                }
                served = self.calls.serve(net);
                served.is_err() || !self.answers.is_empty()
            })?;
        }
        served.map(|()| self.answers.pop_front())
    }

    /// Forgets the bytes and stalls so far.
    pub fn start_timing(&mut self) {
        self.fetched_bytes = 0;
        for flow in self.flows.values_mut() {
            (flow.bytes, flow.longest_stall) = (0, Duration::ZERO);
        }
    }

    /// The flows that are open, in the order of their connections.
    pub fn iter(&self) -> impl Iterator<Item = &Flow> {
        self.flows.values()
    }

    fn serve(&mut self, net: &mut Network, end: Socket) {
        let socket = end.at(Side::Client);
        let Some(flow) = self.flows.get_mut(&socket) else {
            return;
        };
        let received = net.status(end).received;
        if end.side() == Side::Server
            && let Some((_, size)) = flow.request.take_if(|(until, _)| *until <= received)
        {
            match self.declare && flow.kind == Kind::Fetch {
                true => net.send_object(end, size),
                false => net.send(end, size),
            }
        }
        if end != flow.reader || received == flow.seen {
            return;
        }
        let read = received - std::mem::replace(&mut flow.seen, received);
        flow.bytes += read;
        flow.longest_stall = flow.longest_stall(net.now());
        flow.read_at = net.now();
        let (kind, asked_at) = (flow.kind, flow.asked_at);
        if kind == Kind::Fetch {
            self.fetched_bytes += read;
        }
        if flow.answer_end.take_if(|end| *end <= received).is_some() {
            self.answers.push_back(Answer {
                socket,
                kind,
                asked_at,
            });
            if kind == Kind::Fetch {
                self.flows.remove(&socket);
                self.tunnels[0].put_back(net, socket);
            }
        }
    }
}
