//! The kinds of traffic that a scenario can carry.

use std::{fmt, time::Duration};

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
