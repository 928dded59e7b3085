//! Links inside the process, for testing programs that use mpstack.
//!
//! They need no privilege and touch no kernel interface. They follow tokio's clock, so with
//! `#[tokio::test(start_paused = true)]` a minute's outage passes at once. Rate, queue,
//! loss and jitter are those of the simulator's links.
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
mod fabric;

use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use mpstack_sim::LinkConfig;

use crate::lock;
pub(crate) use attachment::Attachment;
use fabric::Fabric;

const MAX_DELAY: Duration = Duration::from_secs(86_400);

/// Joins [`Link`]s: each reaches every other.
#[derive(Clone, Debug, Default)]
pub struct Network {
    fabric: Arc<Mutex<Fabric>>,
}

/// One host's access to a [`Network`]. Clones are the same link, so it can be changed while in use.
#[derive(Clone, Debug)]
pub struct Link {
    network: Network,
    pub(crate) name: String,
    pub(crate) address: IpAddr,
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

    fn lock(&self) -> MutexGuard<'_, Fabric> {
        lock(&self.fabric)
    }
}

impl Link {
    /// Delays each packet by this much, in each direction, but by a day at most.
    pub fn delay(self, one_way: Duration) -> Self {
        self.configure(|link| link.delay(one_way.min(MAX_DELAY)))
    }

    /// Limits each direction to this rate, counted in Ethernet frames, behind a [`queue`](Self::queue).
    pub fn rate(self, bits_per_second: u64) -> Self {
        self.configure(|link| link.rate(bits_per_second.max(1) as f64 / 1e6))
    }

    /// Drops the packets that would wait longer than this for the rate. The default is 50 ms.
    pub fn queue(self, time: Duration) -> Self {
        self.configure(|link| link.queue(time))
    }

    /// Loses each packet with this probability, from 0 to 1, in each direction.
    pub fn loss(self, probability: f64) -> Self {
        self.configure(|link| link.loss(probability))
    }

    /// Adds Gaussian noise of this deviation to each packet's delay. Packets keep their order.
    pub fn jitter(self, deviation: Duration) -> Self {
        self.configure(|link| link.jitter(deviation.min(MAX_DELAY)))
    }

    /// Silently drops every packet from now on, those on their way included.
    pub fn cut(&self) {
        self.change(|direction, _| direction.cut());
    }

    /// Ends a [`cut`](Self::cut).
    pub fn mend(&self) {
        self.change(|direction, _| direction.mend());
    }

    fn configure(self, change: impl Fn(LinkConfig) -> LinkConfig) -> Self {
        self.change(|direction, now| direction.reconfigure(now, &change));
        self
    }

    fn change(&self, change: impl Fn(&mut fabric::Direction, Duration)) {
        let mut fabric = self.network.lock();
        let (access, now) = fabric.access(self.address);
        (access.directions.iter_mut()).for_each(|direction| change(direction, now));
        // What is queued may now arrive sooner than anybody has set a timer for.
        access.host.upgrade().inspect(|host| host.wake());
    }
}
