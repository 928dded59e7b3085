//! Requests and responses over one or more connections.

use std::{collections::VecDeque, time::Duration};

use anyhow::{Result, bail};
use mpstack_sim::{Network, Socket};

use super::piecemeal;
use crate::scenario::Origin;

/// About the size of a bare HTTP request.
pub(super) const REQUEST_BYTES: u64 = 100;
/// A run fails if it makes no progress for this long, in simulated time.
pub(super) const STALL_LIMIT: Duration = Duration::from_secs(600);

/// Moves objects from the senders to their peers, and times them.
pub(super) struct Fetcher {
    pub senders: Vec<Socket>,
    /// Whether the receiver asks for each object.
    pub request: bool,
    pub declare: bool,
    pub origin: Option<Origin>,
    /// How many objects each connection may have under way.
    pub outstanding: usize,
    /// The time from an object's arrival to the request that takes its place.
    pub think: Duration,
}

/// The objects under way on one connection.
#[derive(Default)]
struct Pipeline {
    /// Where each unanswered request ends in the receiver's stream, and the size that it asks for.
    requests: VecDeque<(u64, u64)>,
    /// Where each object ends in the sender's stream, and when it was asked for.
    objects: VecDeque<(u64, Duration)>,
    /// When each think time ends.
    thinking: VecDeque<Duration>,
}

impl Pipeline {
    fn load(&self) -> usize {
        self.objects.len() + self.thinking.len()
    }
}

impl Fetcher {
    /// Fetches the objects in order, each on the first connection with room. Returns their times
    /// from request to last byte, in order of arrival.
    pub fn fetch(&self, net: &mut Network, sizes: &[u64]) -> Result<Vec<Duration>> {
        let mut pipelines: Vec<_> = self.senders.iter().map(|_| Pipeline::default()).collect();
        let mut waiting = sizes.iter().copied();
        let mut times = Vec::with_capacity(sizes.len());
        while times.len() < sizes.len() {
            let before = self.received(net);
            let ended = net.run_for_or_until(STALL_LIMIT, |net| {
                for (pipeline, &sender) in pipelines.iter_mut().zip(&self.senders) {
                    self.serve(net, sender, pipeline, &mut times);
                }
                self.hand_out(net, &mut pipelines, &mut waiting);
                times.len() == sizes.len() || self.failed(net).is_err()
            })?;
            self.failed(net)?;
            if !ended && self.received(net) == before {
                bail!("nothing arrived for {STALL_LIMIT:?} {}", net.describe());
            }
        }
        Ok(times)
    }

    /// Answers the requests that have arrived, and times the objects that have.
    fn serve(
        &self,
        net: &mut Network,
        sender: Socket,
        pipeline: &mut Pipeline,
        times: &mut Vec<Duration>,
    ) {
        while let Some((_, size)) = pipeline
            .requests
            .pop_front_if(|(end, _)| *end <= net.status(sender).received)
        {
            self.send(net, sender, size);
        }
        let received = net.status(sender.peer()).received;
        while let Some((_, asked_at)) = pipeline.objects.pop_front_if(|(end, _)| *end <= received) {
            times.push(net.now() - asked_at);
            if !self.think.is_zero() {
                pipeline.thinking.push_back(net.now() + self.think);
                // Stops the clock there, though no packet may be due.
                net.after(self.think, |_| {});
            }
        }
        pipeline.thinking.retain(|&until| until > net.now());
    }

    fn hand_out(
        &self,
        net: &mut Network,
        pipelines: &mut [Pipeline],
        waiting: &mut impl Iterator<Item = u64>,
    ) {
        while let Some((pipeline, &sender)) = (pipelines.iter_mut().zip(&self.senders))
            .min_by_key(|(pipeline, _)| pipeline.load())
            .filter(|(pipeline, _)| pipeline.load() < self.outstanding)
            && let Some(size) = waiting.next()
        {
            let start = pipeline
                .objects
                .back()
                .map_or(net.status(sender).queued, |(end, _)| *end);
            pipeline.objects.push_back((start + size, net.now()));
            if self.request {
                net.send(sender.peer(), REQUEST_BYTES);
                pipeline
                    .requests
                    .push_back((net.status(sender.peer()).queued, size));
            } else {
                self.send(net, sender, size);
            }
        }
    }

    fn send(&self, net: &mut Network, sender: Socket, size: u64) {
        match self.origin {
            Some(origin) => piecemeal::write(net, sender, origin, 0..size),
            None if self.declare => net.send_object(sender, size),
            None => net.send(sender, size),
        }
    }

    fn received(&self, net: &Network) -> u64 {
        self.senders
            .iter()
            .map(|sender| net.status(sender.peer()).received)
            .sum()
    }

    fn failed(&self, net: &Network) -> Result<(), mpstack_sim::SimError> {
        self.senders
            .iter()
            .try_for_each(|&sender| net.failed(sender))
    }
}
