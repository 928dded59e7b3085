//! A household's calls and videos: steady flows of datagrams that the server sends back.

use std::{cell::RefCell, rc::Rc};

use mpstack_sim::{Network, Side};

use crate::{
    calls::{self, Echoes},
    scenario::{Cadence, Household},
};

/// The datagram flows. A flow's ID is its index.
#[derive(Clone, Default)]
pub(super) struct Calls(Rc<RefCell<Vec<(Cadence, Echoes)>>>);

impl Calls {
    /// Starts them on the network's datagram session, spread over their intervals.
    pub fn start(net: &mut Network, household: &Household) -> Self {
        let timed_from = net.now() + household.settle;
        let echoes = Echoes::new(timed_from..timed_from + household.duration);
        let flows = household.cadences().map(|flow| (flow, echoes.clone()));
        let calls = Self(Rc::new(RefCell::new(flows.collect())));
        let count = household.cadences().count() as u32;
        for (flow, cadence) in (0..).zip(household.cadences()) {
            let calls = calls.clone();
            net.after(cadence.interval * flow / count, move |net| {
                calls.keep_sending(net, flow)
            });
        }
        calls
    }

    /// Echoes what has reached the server, and records what has come back.
    pub fn serve(&self, net: &mut Network) {
        while let Some((flow, datagram)) = net.recv_datagram(Side::Server) {
            net.send_datagram(Side::Server, flow, datagram);
        }
        while let Some((flow, datagram)) = net.recv_datagram(Side::Client) {
            let (cadence, echoes) = &mut self.0.borrow_mut()[flow as usize];
            echoes.on_echo(net.now(), calls::number_of(&datagram, cadence.size));
        }
    }

    /// What has become of each flow's datagrams so far.
    pub fn echoes(&self) -> Vec<Echoes> {
        let flows = self.0.borrow();
        flows.iter().map(|(_, echoes)| echoes.clone()).collect()
    }

    fn keep_sending(self, net: &mut Network, flow: u32) {
        let interval = {
            let (cadence, echoes) = &mut self.0.borrow_mut()[flow as usize];
            let datagram = calls::datagram(echoes.on_sent(net.now()), cadence.size);
            net.send_datagram(Side::Client, flow, datagram.into());
            cadence.interval
        };
        net.after(interval, move |net| self.keep_sending(net, flow));
    }
}
