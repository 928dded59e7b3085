//! The links and the traffic under which a scheduler is measured.

use super::WAITING;

const NEAREST_RTT: u64 = 10_000_000;
const FARTHEST_RTT: u64 = 100_000_000;

/// Sizes are segments and times nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Load {
    pub name: &'static str,
    /// The rate that the paths share.
    pub gbit: u64,
    /// The paths' round trips are spread evenly from the first to the second.
    pub rtts: [u64; 2],
    /// What one ACK covers.
    pub per_ack: u64,
    /// The peer's window.
    pub window: u64,
    /// One ACK in so many shows a lost segment.
    pub acks_per_loss: u64,
    pub traffic: Traffic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Traffic {
    /// The application keeps so many segments waiting.
    Endless(u64),
    /// Objects of these sizes in turn, on lossy paths. Each begins in slow start, once the last one
    /// has been acknowledged.
    Objects([u64; 3]),
}

impl Load {
    /// A good scheduler leaves a path idle if the backlog would be gone before it delivers, so the
    /// round trips differ by no more than the backlog takes to send.
    pub const fn endless(name: &'static str, waiting: u64) -> Self {
        let farthest = NEAREST_RTT + waiting * super::SEGMENT_BITS as u64;
        Self {
            name,
            gbit: 1,
            rtts: [
                NEAREST_RTT,
                if farthest < FARTHEST_RTT {
                    farthest
                } else {
                    FARTHEST_RTT
                },
            ],
            per_ack: 2,
            window: 1 << 40,
            acks_per_loss: 5000,
            traffic: Traffic::Endless(waiting),
        }
    }

    /// Less than the paths hold in the farthest one's round trip, so BLEST waits and others block.
    pub const WINDOW: Self = Self {
        window: 8000,
        ..Self::endless("window", WAITING[2])
    };

    /// One segment in a hundred is lost, so the paths are nearly always repairing.
    pub const LOSS: Self = Self {
        acks_per_loss: 50,
        ..Self::endless("loss", WAITING[2])
    };

    /// 22 kB, 150 kB and 1 MB.
    pub const OBJECTS: Self = Self {
        rtts: [NEAREST_RTT, 2 * NEAREST_RTT],
        acks_per_loss: Self::LOSS.acks_per_loss,
        traffic: Traffic::Objects([15, 105, 700]),
        ..Self::endless("objects", 0)
    };

    /// With segmentation offload: 64 kB leave at once, and one ACK covers them.
    pub const BURSTS: Self = Self {
        gbit: 10,
        per_ack: 45,
        ..Self::endless("bursts", WAITING[2])
    };

    pub const ALL: [Self; 7] = [
        Self::endless("10-waiting", WAITING[0]),
        Self::endless("1000-waiting", WAITING[1]),
        Self::endless("100000-waiting", WAITING[2]),
        Self::WINDOW,
        Self::LOSS,
        Self::OBJECTS,
        Self::BURSTS,
    ];
}
