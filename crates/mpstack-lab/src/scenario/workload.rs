//! The kinds of traffic that a scenario can carry.

use std::{fmt, iter::repeat_n, str::FromStr, time::Duration};

use super::{Load, caps::MAX_FLOWS};

/// The traffic of a scenario. It starts once every subflow has joined.
#[derive(Clone, Debug, PartialEq)]
pub enum Workload {
    /// Objects of one size, one after another.
    Objects(Objects),
    /// As much data as the paths take.
    Bulk(Bulk),
    /// A web page, over one connection or several.
    Page(Page),
    /// Adaptive video.
    Dash(Dash),
    /// Endless transfers, chats and fetches together.
    Household(Household),
    /// Many new connections at once.
    Burst(Burst),
}

/// Endless transfers with chats and fetches beside them, each on its own connection.
#[derive(Clone, Debug, PartialEq)]
pub struct Household {
    /// The endless transfers.
    pub load: Load,
    /// How many connections exchange small messages. There is at least one.
    pub chats: usize,
    /// How many objects are fetched together, each as a new flow.
    pub fetches: usize,
    /// Bytes in each of them.
    pub fetch_size: u64,
    /// The time from the start of those fetches to the start of the next.
    pub fetch_interval: Duration,
    /// How many flows of [`Cadence::CALL`] go to an echo.
    pub calls: usize,
    /// How many flows of [`video`](Self::video) do.
    pub videos: usize,
    /// What each video sends.
    pub video: Cadence,
    /// The endless transfers over QUIC.
    pub quic: Load,
    /// Their congestion control.
    pub quic_cc: QuicControl,
    /// How many two-way video calls adapt their bit rate as WebRTC does.
    pub webrtc: usize,
    /// The most video that each end of such a call sends.
    pub webrtc_mbit: f64,
    /// The untimed start.
    pub settle: Duration,
    /// The timed part.
    pub duration: Duration,
}

/// The congestion control of a QUIC transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuicControl {
    /// quinn's default, whose slow start ends only on loss.
    Cubic,
    /// NewReno whose slow start also ends when the round trip rises, as quic-go's does.
    HyStart,
}

/// A steady flow of datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cadence {
    /// Bytes in each.
    pub size: usize,
    /// The time from one to the next.
    pub interval: Duration,
    /// So many leave together every 2 s, as a key frame. They count towards the rate.
    pub key_frame: u32,
}

/// Rounds in which many new connections each fetch one object, all at once.
#[derive(Clone, Debug, PartialEq)]
pub struct Burst {
    /// How many connections a round opens.
    pub connections: usize,
    /// Bytes in each object.
    pub size: u64,
    /// How many rounds are timed.
    pub count: u32,
    /// How many untimed rounds come first.
    pub warm: u32,
    /// The time from the end of one round to the start of the next.
    pub gap: Duration,
}

/// Objects of one size, one after another on one connection.
#[derive(Clone, Debug, PartialEq)]
pub struct Objects {
    /// Bytes in each object.
    pub size: u64,
    /// How many objects are timed.
    pub count: u32,
    /// How many untimed objects come first.
    pub warm: u32,
    /// The time from one object's arrival to the start of the next.
    pub gap: Duration,
    /// Whether an object is timed from the receiver's small request, or from the sender's write.
    pub request: bool,
    /// Whether the client sends the objects.
    pub upload: bool,
}

/// As much data as the paths take.
#[derive(Clone, Debug, PartialEq)]
pub struct Bulk {
    /// How long it runs.
    pub duration: Duration,
    /// Whether the client sends.
    pub upload: bool,
}

/// A web page, loaded several times on the same connections.
#[derive(Clone, Debug, PartialEq)]
pub struct Page {
    /// Bytes in each object. The first is the document: the rest are requested once it arrives.
    pub sizes: Vec<u64>,
    /// How many connections share the objects.
    pub connections: usize,
    /// How many requests each connection has open at a time: many in HTTP/2, one in HTTP/1.1.
    pub outstanding: usize,
    /// The time from an object's arrival to the request that takes its place.
    pub think: Duration,
    /// How many loads are timed.
    pub count: u32,
    /// How many untimed loads come first.
    pub warm: u32,
    /// The time from the end of one load to the start of the next.
    pub gap: Duration,
}

/// Video with a buffer-based player (Huang et al., SIGCOMM 2014).
#[derive(Clone, Debug, PartialEq)]
pub struct Dash {
    /// The video's length.
    pub duration: Duration,
    /// The playing time of one chunk.
    pub chunk: Duration,
    /// The available bit rates in Mbit/s, lowest first.
    pub bitrates_mbit: Vec<f64>,
    /// The player's buffer. It stops fetching while another chunk would not fit.
    pub buffer: Duration,
    /// At or below this buffer level the player asks for the lowest bit rate.
    pub reservoir: Duration,
    /// Over this much more buffer, the bit rate rises linearly to the highest.
    pub cushion: Duration,
}

impl Workload {
    /// Objects of 22 kB, 150 kB and 1 MB, then a bulk download.
    pub fn standard() -> Vec<Self> {
        let objects = [22_000, 150_000, 1_000_000].map(|size| Self::Objects(Objects::new(size)));
        let bulk = Self::Bulk(Bulk::default());
        objects.into_iter().chain([bulk]).collect()
    }

    /// The workloads that the flags `--household` and `--burst` ask for.
    pub fn many_flows(households: &[Household], burst: Option<u16>) -> Vec<Self> {
        let households = households.iter().cloned().map(Self::Household);
        let burst = burst.map(|connections| Burst {
            connections: connections.into(),
            ..Burst::default()
        });
        households.chain(burst.map(Self::Burst)).collect()
    }

    /// Whether it opens connections as it goes, through a tunnel.
    pub fn has_many_flows(&self) -> bool {
        matches!(self, Self::Household(_) | Self::Burst(_))
    }
}

impl Cadence {
    /// 200 bytes, 50 times a second.
    pub const CALL: Self = Self {
        size: 200,
        interval: Duration::from_millis(20),
        key_frame: 0,
    };

    /// Datagrams of 1,200 bytes at this rate.
    pub fn video(mbit: f64) -> Self {
        let size = 1200;
        let interval = Duration::from_secs_f64(size as f64 * 8e-6 / mbit);
        Self {
            size,
            interval,
            key_frame: 0,
        }
    }

    /// When the datagram of this number leaves, counted from the first.
    pub fn due(&self, number: u32) -> Duration {
        let group = (Duration::from_secs(2).div_duration_f64(self.interval) as u32).max(1);
        let (place, key_frame) = (number % group, self.key_frame.min(group - 1));
        let after_key_frame =
            f64::from(place.saturating_sub(key_frame)) / f64::from(group - key_frame);
        self.interval * (number - place) + (self.interval * group).mul_f64(after_key_frame)
    }
}

impl Household {
    /// 1,200 datagrams a second: more than either uplink of `home` takes.
    const VIDEO_MBIT: f64 = 11.52;
    /// The size of a chat's message, and of its answer.
    pub const CHAT_BYTES: u64 = 200;
    /// A chat sends this often, or as soon as it has its answer if that takes longer.
    pub const CHAT_INTERVAL: Duration = Duration::from_millis(40);
    /// So many exchanges on idle links come before everything else.
    pub const IDLE_EXCHANGES: usize = 15;
    /// No fetch starts while this many are under way, so that connections do not pile up on links
    /// that are too slow for them.
    pub const MAX_OPEN_FETCHES: usize = 256;

    /// These transfers beside one chat and a fetch of 60 kB every 300 ms, timed for 7 s after 5.
    pub fn new(downloads: usize, uploads: usize) -> Self {
        Self {
            load: Load { downloads, uploads },
            chats: 1,
            fetches: 1,
            fetch_size: 60_000,
            fetch_interval: Duration::from_millis(300),
            calls: 0,
            videos: 0,
            video: Cadence::video(Self::VIDEO_MBIT),
            quic: Load::default(),
            quic_cc: QuicControl::Cubic,
            webrtc: 0,
            webrtc_mbit: 1.7,
            settle: Duration::from_secs(5),
            duration: Duration::from_secs(7),
        }
    }

    /// Whether any of its flows is UDP.
    pub fn has_datagrams(&self) -> bool {
        self.calls + self.videos + self.webrtc + self.quic.downloads + self.quic.uploads > 0
    }

    /// The calls, then the videos.
    pub fn cadences(&self) -> impl Iterator<Item = Cadence> {
        repeat_n(Cadence::CALL, self.calls).chain(repeat_n(self.video, self.videos))
    }

    /// How many chat messages, fetches and datagrams a run has at most.
    pub(super) fn exchanges(&self) -> f64 {
        let time = self.settle + self.duration;
        let datagrams = self
            .cadences()
            .map(|flow| time.div_duration_f64(flow.interval));
        datagrams.sum::<f64>()
            + self.chats as f64 * time.div_duration_f64(Self::CHAT_INTERVAL)
            + self.fetches as f64 * time.div_duration_f64(self.fetch_interval)
    }
}

/// `8` is eight downloads, and `8+4` adds four uploads.
impl FromStr for Household {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (down, up) = text.split_once('+').unwrap_or((text, "0"));
        let count = |text: &str| {
            let count = text.trim().parse().ok();
            let count = count.filter(|&count| count as u64 <= MAX_FLOWS);
            count.ok_or_else(|| {
                format!("write DOWNLOADS or DOWNLOADS+UPLOADS, each from 0 to {MAX_FLOWS}")
            })
        };
        Ok(Self::new(count(down)?, count(up)?))
    }
}

impl Burst {
    /// One object with all of a round's bytes. Its [limit](super::Scenario::limit_ms) is the
    /// round's.
    pub fn as_one_object(&self) -> Objects {
        Objects::new(self.size * self.connections as u64)
    }
}

impl Default for Burst {
    fn default() -> Self {
        Self {
            connections: 40,
            size: 30_000,
            count: 5,
            warm: 1,
            gap: Duration::from_secs(1),
        }
    }
}

impl Objects {
    /// Thirty requested downloads after three untimed ones, 150 ms apart.
    pub fn new(size: u64) -> Self {
        Self {
            size,
            count: 30,
            warm: 3,
            gap: Duration::from_millis(150),
            request: true,
            upload: false,
        }
    }
}

impl Default for Bulk {
    fn default() -> Self {
        Self {
            duration: Duration::from_secs(10),
            upload: false,
        }
    }
}

impl Page {
    /// Five multiplexed loads on one connection, a second apart.
    pub fn new(sizes: Vec<u64>) -> Self {
        Self {
            sizes,
            connections: 1,
            outstanding: 100,
            think: Duration::ZERO,
            count: 5,
            warm: 0,
            gap: Duration::from_secs(1),
        }
    }
}

impl Default for Dash {
    /// The chunk length and bit rates of the ECF paper (Lim et al., CoNEXT 2017).
    fn default() -> Self {
        Self {
            duration: Duration::from_secs(300),
            chunk: Duration::from_secs(5),
            bitrates_mbit: vec![0.26, 0.64, 1.0, 1.6, 4.14, 8.47],
            buffer: Duration::from_secs(30),
            reservoir: Duration::from_secs(5),
            cushion: Duration::from_secs(15),
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Objects(objects) => {
                let noun = if objects.upload { "uploads" } else { "objects" };
                write!(f, "{} {noun}", size_text(objects.size))
            }
            Self::Bulk(bulk) => {
                let noun = if bulk.upload { "upload" } else { "download" };
                write!(f, "{} s bulk {noun}", bulk.duration.as_secs_f64())
            }
            Self::Page(page) => {
                let size = size_text(page.sizes.iter().sum());
                write!(f, "{size} page of {} objects", page.sizes.len())?;
                match page.connections {
                    1 => Ok(()),
                    connections => write!(f, " on {connections} connections"),
                }
            }
            Self::Dash(dash) => write!(f, "{} s video", dash.duration.as_secs_f64()),
            Self::Household(household) => {
                let Load { downloads, uploads } = household.load;
                write!(f, "household of {downloads} down, {uploads} up")?;
                for (count, noun) in [(household.calls, "call"), (household.videos, "video")] {
                    match count {
                        0 => {}
                        1 => write!(f, ", 1 {noun}")?,
                        _ => write!(f, ", {count} {noun}s")?,
                    }
                }
                Ok(())
            }
            Self::Burst(burst) => {
                let size = size_text(burst.size);
                write!(f, "burst of {} connections of {size}", burst.connections)
            }
        }
    }
}

fn size_text(bytes: u64) -> String {
    let (unit, name) = match bytes {
        ..1000 => (1.0, "B"),
        1000..1_000_000 => (1e3, "kB"),
        _ => (1e6, "MB"),
    };
    format!("{} {name}", (bytes as f64 / unit * 100.0).round() / 100.0)
}
