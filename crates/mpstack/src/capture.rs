//! UDP and ping taken over on their way through the host.

use std::future::poll_fn;
use std::io;
use std::sync::Mutex;

use mpstack_tun::{Captured, Readable, Tap, TapBuffer};

use crate::site::Chore;
use crate::{InterceptRules, Stack, lock};

/// Gets the datagrams that [`Stack::capture`] takes, and returns their answers. Dropping it gives
/// them back to the ordinary route.
#[derive(Debug)]
pub struct Capture {
    stack: Stack,
    tap: Readable<Tap>,
    buffer: Mutex<TapBuffer>,
}

impl Capture {
    pub(crate) fn new(stack: Stack, tap: Tap) -> io::Result<Self> {
        let number = tap.number();
        let tap =
            Readable::new(tap).inspect_err(|_| stack.assign(Chore::StopCapturing { number }))?;
        Ok(Self {
            stack,
            tap,
            buffer: Mutex::default(),
        })
    }

    /// Calls `take` with each datagram, put together from its fragments, until the device fails.
    /// Only one task may do so at a time. Cancel-safe.
    pub async fn for_each(&self, mut take: impl FnMut(Captured<'_>)) -> io::Error {
        loop {
            let mut read = |tap: &Tap| tap.receive(&mut lock(&self.buffer), &mut take);
            if let Err(error) = poll_fn(|cx| self.tap.poll_read_shared(cx, &mut read)).await {
                return error;
            }
        }
    }

    /// Sends a datagram to its inner end, as if from its outer one. It never waits.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if its ends differ in family, or it is too long for IP.
    pub fn answer(&self, datagram: Captured<'_>) -> io::Result<()> {
        self.tap.send(datagram)
    }

    /// Replaces the rules in one step, for flows that exist too. After an error the old rules stand.
    pub async fn set_rules(&self, rules: InterceptRules) -> io::Result<()> {
        let (site, number) = (self.stack.site(), self.tap.number());
        site.run(move |site| site.firewall()?.set_capture_rules(number, rules))
            .await
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        let number = self.tap.number();
        self.stack.assign(Chore::StopCapturing { number });
    }
}
