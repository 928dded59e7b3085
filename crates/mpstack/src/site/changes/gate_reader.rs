//! The task that hands the workers what the host's firewall has let through to a listener.

use std::future::poll_fn;
use std::io;

use mpstack_tun::{Host, Readable};
use tokio::task::JoinHandle;

use crate::worker::Workers;

/// Dropping it ends the task.
pub(super) struct GateReader(Option<JoinHandle<()>>);

impl GateReader {
    pub(super) fn start(host: &mut Host, workers: Workers) -> io::Result<Self> {
        let mut gate = match host.open_gate() {
            Ok(gate) => Readable::new(gate)?,
            Err(error) => {
                tracing::warn!(
                    "{error}; the firewall's INPUT rules do not apply to our ports, \
                     so filter them in FORWARD"
                );
                return Ok(Self(None));
            }
        };
        let admit = async move {
            for turn in (0..workers.len()).cycle() {
                let deliver = |packet: &[u8]| workers.deliver(packet, turn);
                let read = poll_fn(|cx| gate.poll_read(cx, |gate| gate.receive(deliver)));
                if let Err(error) = read.await {
                    let message = format!("cannot read new connections: {error}");
                    return workers.fail(&io::Error::new(error.kind(), message));
                }
            }
        };
        Ok(Self(Some(tokio::spawn(admit))))
    }
}

impl Drop for GateReader {
    fn drop(&mut self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}
