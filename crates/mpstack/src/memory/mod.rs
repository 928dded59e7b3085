//! Links inside the process, for testing programs that use mpstack.
//!
//! They need no privilege and touch no kernel interface. They follow tokio's clock, so with
//! `#[tokio::test(start_paused = true)]` a minute's outage passes at once.
//!
//! ```
//! use std::time::Duration;
//!
//! use mpstack::{Stack, memory::Network};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> std::io::Result<()> {
//! let network = Network::new();
//! let wifi = network.link("wifi", [10, 0, 1, 2]).delay(Duration::from_millis(5));
//! let lte = network.link("lte", [10, 0, 2, 2]).delay(Duration::from_millis(20));
//! let phone = Stack::builder().build_in_memory(&[wifi.clone(), lte])?;
//! let server = Stack::builder().build_in_memory(&[network.link("eth0", [10, 9, 0, 2])])?;
//!
//! let listener = server.listen("10.9.0.2:80").await?;
//! let mut sender = phone.connect("10.9.0.2:80").await?;
//! let (mut receiver, _) = listener.accept().await?;
//!
//! tokio::time::sleep(Duration::from_millis(300)).await;
//! wifi.cut();
//! sender.write_all(b"still here").await?;
//! let mut message = [0; 10];
//! receiver.read_exact(&mut message).await?;
//! assert_eq!(&message, b"still here");
//! # Ok(()) }
//! ```

mod attachment;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use tokio::time::Instant;

use crate::lock;
pub(crate) use attachment::Attachment;
use attachment::{Inbox, Packet};

/// A link with a rate drops what would wait longer than this.
const QUEUE_TIME: Duration = Duration::from_millis(50);
const MAX_DELAY: Duration = Duration::from_secs(86_400);

/// Joins [`Link`]s: each reaches every other.
#[derive(Clone, Debug, Default)]
pub struct Network {
    links: Arc<Mutex<HashMap<IpAddr, Conditions>>>,
}

/// One host's access to a [`Network`]. Clones are the same link, so it can be changed while in use.
#[derive(Clone, Debug)]
pub struct Link {
    network: Network,
    pub(crate) name: String,
    pub(crate) address: IpAddr,
}

#[derive(Debug, Default)]
struct Conditions {
    delay: Duration,
    bits_per_second: Option<u64>,
    cut: bool,
    /// Until when it is busy, from its host and towards it.
    busy_until: [Option<Instant>; 2],
    host: Weak<Inbox>,
}

impl Network {
    /// Makes a network without links.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a link for the host at `address`, with no delay and no limit on its rate.
    pub fn link(&self, name: &str, address: impl Into<IpAddr>) -> Link {
        Link {
            network: self.clone(),
            name: name.to_owned(),
            address: address.into(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<IpAddr, Conditions>> {
        lock(&self.links)
    }

    fn carry(&self, from: IpAddr, to: IpAddr, packet: Packet) -> Option<()> {
        let mut links = self.lock();
        let (mut sent, mut delay) = (Instant::now(), Duration::ZERO);
        for (direction, address) in [from, to].into_iter().enumerate() {
            let link = links.get_mut(&address)?;
            sent = link.pass(direction, sent, packet.len())?;
            delay += link.delay;
        }
        links.get(&to)?.host.upgrade()?.put(sent + delay, packet);
        Some(())
    }
}

impl Link {
    /// Delays each packet by this much, in each direction, but by a day at most.
    pub fn delay(self, one_way: Duration) -> Self {
        self.change(|link| link.delay = one_way.min(MAX_DELAY));
        self
    }

    /// Limits each direction to this rate, behind a queue of 50 ms.
    pub fn rate(self, bits_per_second: u64) -> Self {
        self.change(|link| link.bits_per_second = Some(bits_per_second.max(1)));
        self
    }

    /// Silently drops every packet from now on.
    pub fn cut(&self) {
        self.change(|link| link.cut = true);
    }

    /// Ends a [`cut`](Self::cut).
    pub fn mend(&self) {
        self.change(|link| link.cut = false);
    }

    fn change<T>(&self, change: impl FnOnce(&mut Conditions) -> T) -> T {
        change(self.network.lock().entry(self.address).or_default())
    }
}

impl Conditions {
    /// When a packet that comes at `time` has been sent, unless it is dropped.
    fn pass(&mut self, direction: usize, time: Instant, bytes: usize) -> Option<Instant> {
        let Some(rate) = self.bits_per_second else {
            return (!self.cut).then_some(time);
        };
        let start = self.busy_until[direction].map_or(time, |busy| busy.max(time));
        if self.cut || start - time > QUEUE_TIME {
            return None;
        }
        let end = start + Duration::from_nanos(bytes as u64 * 8_000_000_000 / rate);
        self.busy_until[direction] = Some(end);
        Some(end)
    }
}
