//! Flows taken over on their way through a Linux host.

use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use mpstack_tun::{Ends, Finding, Handover, Intake, Readable, Standing, Tracker};
use tokio::task::JoinSet;

use crate::flows::Inside;
use crate::platform::Platform;
use crate::site::Chore;
use crate::wire::Wire;
use crate::worker::{Clock, Workers};
use crate::{Flows, InterceptRules, Stack, Verdict};

/// The [`Flows`] that [`Stack::intercept`] takes. Dropping it gives them back to the ordinary route.
#[derive(Debug)]
pub struct Interceptor {
    stack: Stack,
    flows: Flows,
    standing: Arc<Standing>,
    _readers: JoinSet<()>,
}

/// The host's firewall, which passes only the flows that it tracks.
struct Firewall {
    tracker: Tracker,
    standing: Arc<Standing>,
}

impl Inside for Firewall {
    fn admit(&self, flow: Ends) {
        self.tracker.track(flow);
    }

    fn admit_inbound(&self, flow: Ends) {
        self.tracker.track_inbound(flow);
    }

    fn admit_briefly(&self, flow: Ends, send: &mut dyn FnMut()) {
        self.tracker.track_briefly(flow, send);
    }

    fn mtu(&self) -> usize {
        self.standing.classifier().mtu()
    }
}

impl Interceptor {
    pub(crate) fn new(stack: Stack, intake: Intake) -> io::Result<Self> {
        let firewall = Firewall {
            tracker: intake.tracker,
            standing: intake.standing.clone(),
        };
        let (mut wire, clock) = (Wire::tun(intake.device)?, Clock::of(Platform::NATIVE));
        (intake.probes.iter()).for_each(|probe| wire.send_packet(probe));
        let flows = Flows::start(stack.clone(), wire, clock, firewall)?;
        let mut readers = JoinSet::new();
        for handover in intake.handovers {
            readers.spawn(read(Readable::new(handover)?, flows.workers().clone()));
        }
        let (own, all) = (flows.workers().clone(), stack.site().workers.clone());
        readers.spawn(async move { all.fail(&own.failure().await) });
        Ok(Self {
            stack,
            flows,
            standing: intake.standing,
            _readers: readers,
        })
    }

    /// Replaces the rules in one step. Flows that have been answered still come here. After an
    /// error the old rules stand.
    pub async fn set_rules(&self, rules: InterceptRules) -> io::Result<()> {
        let site = self.stack.site();
        site.run(move |site| site.firewall()?.set_intercept_rules(rules))
            .await
    }

    /// What the rules mean for a flow now.
    pub fn verdict(&self, flow: Ends) -> Verdict {
        self.standing.classifier().verdict(flow)
    }

    /// Whether `ip` is this host's, or in a network that reaches the world through this host. Only
    /// there does [`Flows::connect`] get an answer.
    pub fn is_behind(&self, ip: IpAddr) -> bool {
        self.standing.classifier().is_behind(ip)
    }

    /// Whether `ip` is [behind this host](Self::is_behind) or in the subnet of an uplink.
    pub fn is_local(&self, ip: IpAddr) -> bool {
        self.standing.classifier().is_local(ip)
    }

    /// That of the LAN's host which has lately begun a flow from `ip`, unless a router lies between.
    pub fn hardware_address(&self, ip: IpAddr) -> Option<[u8; 6]> {
        let seen = self.standing.witness.hardware_address(ip);
        seen.filter(|_| self.standing.classifier().is_on_link(ip))
    }

    /// Has `observer` called with each DNS answer that the rules [show](InterceptRules::show_answers),
    /// and its destination. It must not wait. Only the first observer counts.
    pub fn observe_answers(&self, observer: impl Fn(IpAddr, &[u8]) + Send + Sync + 'static) {
        self.standing.witness.observe_answers(observer);
    }

    /// A rule of the host's firewall that stops a LAN's flows once they are taken. That LAN keeps
    /// the ordinary route meanwhile, unless the rules [fail closed](InterceptRules::fail_closed).
    pub fn obstacle(&self) -> Option<Finding> {
        self.standing.classifier().obstacle().cloned()
    }

    /// Says whether rules that fail closed go on blocking after this and its stack have ended, as
    /// they do after `kill -9`. At first they do only if they have replaced such a block.
    pub fn keep_block(&self, keeps: bool) {
        self.standing.outlast_stack(keeps);
    }
}

async fn read(mut handover: Readable<Handover>, workers: Workers) {
    loop {
        let deliver = |packet: &[u8]| workers.deliver(packet, 0);
        let read = poll_fn(|cx| handover.poll_read(cx, |it| it.receive(deliver)));
        if let Err(error) = read.await {
            let message = format!("cannot read new flows: {error}");
            return workers.fail(&io::Error::new(error.kind(), message));
        }
    }
}

impl Deref for Interceptor {
    type Target = Flows;

    fn deref(&self) -> &Flows {
        &self.flows
    }
}

impl Drop for Interceptor {
    fn drop(&mut self) {
        self.stack.assign(Chore::StopIntercepting);
    }
}
