//! Socket buffers that grow by the rules of Linux 3.18 with out-of-tree MPTCP, at the default
//! `tcp_rmem` and `tcp_wmem`. Sizes count payload only.

use std::time::Duration;

use mpstack_core::{ConnectionConfig, ConnectionStats, SubflowState, SubflowStats};
use mpstack_sim::{Network, Socket};

use crate::scenario::Scenario;

/// Twenty segments. Each subflow adds as much to the connection's window.
const FIRST_WINDOW: u64 = 29_200;
/// How far a subflow's window opens before the reader's pace is known: half of its first buffer.
const FIRST_CLAMP: u64 = 184_640;
/// Half of the 6 MiB in `tcp_rmem`; the kernel sets the other half aside for its overhead.
const MAX_WINDOW: u64 = 3 << 20;
/// Twice the initial congestion window.
const FIRST_SEND_BUFFER: u64 = 29_200;
const MAX_SEND_BUFFER: u64 = 4 << 20;

pub(super) fn at_first(config: ConnectionConfig) -> ConnectionConfig {
    config
        .send_buffer(FIRST_SEND_BUFFER as usize)
        .receive_buffer(FIRST_WINDOW as usize)
}

/// Lets the buffers between `sender` and its peer grow, if the scenario asks for that and does not
/// fix them.
pub(super) fn tune(net: &mut Network, sender: Socket, scenario: &Scenario) {
    if scenario.tcp.linux_buffers && scenario.send_buffer.is_none() {
        tune_sender(net, sender);
    }
    if scenario.tcp.linux_buffers && scenario.receive_buffer.is_none() {
        tune_receiver(net, sender.peer());
    }
}

fn active(stats: &ConnectionStats) -> impl Iterator<Item = &SubflowStats> {
    let subflows = stats.subflows.iter();
    subflows.filter(|subflow| subflow.state == SubflowState::Active)
}

fn slowest_rtt(stats: &ConnectionStats) -> Duration {
    let rtts = active(stats).map(|subflow| subflow.srtt);
    rtts.max().unwrap_or_default()
}

/// The send buffer is the sum, over the subflows, of twice what each sends in the slowest one's
/// round trip. It never shrinks.
fn tune_sender(net: &mut Network, socket: Socket) {
    let mut size = FIRST_SEND_BUFFER;
    net.on_wake(socket, move |_, stream| {
        let stats = stream.stats();
        let slowest = slowest_rtt(&stats);
        let needs = |subflow: &SubflowStats| {
            let rounds = slowest.div_duration_f64(subflow.srtt);
            ((2.0 * subflow.cwnd as f64 * rounds) as u64).max(FIRST_SEND_BUFFER)
        };
        let wanted = active(&stats).map(needs).sum::<u64>().min(MAX_SEND_BUFFER);
        if wanted > size {
            size = wanted;
            stream.set_send_buffer(size as usize);
        }
    });
}

fn tune_receiver(net: &mut Network, socket: Socket) {
    let mut window = Window::default();
    net.on_wake(socket, move |now, stream| {
        let stats = stream.stats();
        let subflows = active(&stats).count().max(1) as u64;
        let size = window.after(now, stats.bytes_received, subflows, slowest_rtt(&stats));
        stream.set_receive_buffer(size as usize);
    });
}

/// The window opens by two bytes for each byte received, up to a clamp that follows the reader.
#[derive(Default)]
struct Window {
    size: u64,
    clamp: u64,
    subflows: u64,
    received: u64,
    /// When the current round trip began, and the bytes received by then.
    round: (Duration, u64),
    /// The most that was read in one round trip.
    most_read: u64,
}

impl Window {
    fn after(&mut self, now: Duration, received: u64, subflows: u64, rtt: Duration) -> u64 {
        let joined = subflows.saturating_sub(self.subflows);
        self.subflows += joined;
        self.clamp += joined * FIRST_CLAMP;
        if now - self.round.0 >= rtt {
            let read = received - std::mem::replace(&mut self.round, (now, received)).1;
            // Dynamic right-sizing: twice a round's bytes, and more while the sender speeds up.
            let factor = match read as f64 / self.most_read.max(FIRST_WINDOW) as f64 {
                ..1.25 => 2,
                ..1.5 => 3,
                _ => 4,
            };
            self.most_read = self.most_read.max(read);
            self.clamp = self.clamp.max(factor * read);
        }
        let opened = joined * FIRST_WINDOW + 2 * (received - self.received);
        self.received = received;
        self.size = (self.size + opened).min(self.clamp).min(MAX_WINDOW);
        self.size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_opens_with_data_and_then_with_the_readers_pace() {
        let (mut window, ms) = (Window::default(), Duration::from_millis);
        let mut after = |at, received, subflows| window.after(ms(at), received, subflows, ms(100));
        assert_eq!([after(0, 0, 1), after(1, 0, 2)], [29_200, 58_400]);
        assert_eq!(after(2, 10_000, 2), 78_400);
        assert_eq!(after(50, 300_000, 2), 2 * FIRST_CLAMP);
        assert_eq!(after(100, 600_000, 2), 2 * FIRST_CLAMP + 600_000);
        assert_eq!(after(200, 9_000_000, 2), MAX_WINDOW);
    }
}
