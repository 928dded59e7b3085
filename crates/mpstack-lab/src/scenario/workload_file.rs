//! The `[workload]` table's keys and their limits.

use std::{
    ops::{Range, RangeInclusive},
    time::Duration,
};

use anyhow::Result;
use serde::Deserialize;
use toml::Spanned;

use super::{
    Bulk, Burst, Cadence, Dash, Household, Load, Objects, Page, QuicControl, Workload,
    caps::{MAX_FLOWS, MAX_OBJECTS, MAX_SECONDS, MAX_TOTAL_BYTES},
    source::{Field, Number, Source},
};

const OBJECT_BYTES: RangeInclusive<u64> = 1..=10_000_000_000;
const MAX_PAGE_OBJECTS: usize = 1000;
const MAX_CALLS: u64 = 100;
const KINDS: [&str; 8] = [
    "objects",
    "bulk",
    "upload",
    "page",
    "parallel",
    "dash",
    "household",
    "burst",
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct WorkloadTable {
    kind: Field<String>,
    size: Number,
    count: Number,
    warm: Number,
    gap_ms: Number,
    request: Field<bool>,
    seconds: Number,
    sizes: Field<Vec<Spanned<f64>>>,
    connections: Number,
    outstanding: Number,
    chunk_s: Number,
    bitrates_mbit: Field<Vec<Spanned<f64>>>,
    buffer_s: Number,
    reservoir_s: Number,
    cushion_s: Number,
    downloads: Number,
    uploads: Number,
    chats: Number,
    fetches: Number,
    fetch_size: Number,
    fetch_every_ms: Number,
    calls: Number,
    videos: Number,
    video_mbit: Number,
    key_frame_bytes: Number,
    quic_downloads: Number,
    quic_uploads: Number,
    quic_cc: Field<String>,
    webrtc: Number,
    webrtc_mbit: Number,
    settle_s: Number,
}

/// The table, with its source and position for error messages.
struct Checker<'a> {
    source: &'a Source<'a>,
    table: &'a WorkloadTable,
    span: Range<usize>,
}

impl WorkloadTable {
    /// Keys of another kind are ignored, so that changing `kind` is enough to try
    /// the same file with other traffic.
    pub fn check(source: &Source<'_>, spanned: &Spanned<Self>) -> Result<Workload> {
        let (table, span) = (spanned.get_ref(), spanned.span());
        let checker = Checker {
            source,
            table,
            span,
        };
        let kind = match &table.kind {
            Some(word) => source.choice("kind", word, &KINDS)?,
            None if table.downloads.is_some() || table.uploads.is_some() => "household",
            None if table.seconds.is_some() && table.size.is_none() => "bulk",
            None => "objects",
        };
        let upload = kind == "upload";
        Ok(match kind {
            "bulk" => Workload::Bulk(checker.bulk(upload)?),
            "upload" if table.size.is_none() => Workload::Bulk(checker.bulk(upload)?),
            "objects" | "upload" => Workload::Objects(checker.objects(upload)?),
            "page" | "parallel" => Workload::Page(checker.page(kind == "page")?),
            "household" => Workload::Household(checker.household()?),
            "burst" => Workload::Burst(checker.burst()?),
            _ => Workload::Dash(checker.dash()?),
        })
    }
}

impl Checker<'_> {
    fn fail<T>(&self, cause: &str) -> Result<T> {
        Err(self.source.error(self.span.clone(), cause))
    }

    fn seconds(&self, key: &str, field: &Number, least: f64) -> Result<Option<Duration>> {
        let seconds = self.source.number(key, field, least..=MAX_SECONDS)?;
        Ok(seconds.map(Duration::from_secs_f64))
    }

    /// Overwrites the defaults with the file's `count`, `warm` and `gap_ms`, for rounds of `sizes`.
    fn repeats(
        &self,
        sizes: &[u64],
        count: &mut u32,
        warm: &mut u32,
        gap: &mut Duration,
    ) -> Result<()> {
        let Self { source, table, .. } = self;
        let whole = |key, field, least| source.whole(key, field, least..=MAX_OBJECTS);
        *count = whole("count", &table.count, 1)?.map_or(*count, |n| n as u32);
        *warm = whole("warm", &table.warm, 0)?.map_or(*warm, |n| n as u32);
        let gap_ms = source.number("gap_ms", &table.gap_ms, 0.0..=3_600_000.0)?;
        *gap = gap_ms.map_or(*gap, super::from_millis);

        self.check_total(f64::from(*count + *warm) * sizes.iter().sum::<u64>() as f64)
    }

    fn check_total(&self, bytes: f64) -> Result<()> {
        match bytes > MAX_TOTAL_BYTES {
            true => self.fail("the workload moves more than the limit of 100 GB"),
            false => Ok(()),
        }
    }

    fn bulk(&self, upload: bool) -> Result<Bulk> {
        let duration = self.seconds("seconds", &self.table.seconds, 0.1)?;
        let duration = duration.unwrap_or(Bulk::default().duration);
        Ok(Bulk { duration, upload })
    }

    fn objects(&self, upload: bool) -> Result<Objects> {
        let Some(size) = self.source.whole("size", &self.table.size, OBJECT_BYTES)? else {
            return self.fail("an objects workload needs size, in bytes");
        };
        let request = self.table.request.as_ref();
        let mut objects = Objects {
            request: request.map_or(!upload, |request| *request.get_ref()),
            upload,
            ..Objects::new(size)
        };
        self.repeats(
            &[size],
            &mut objects.count,
            &mut objects.warm,
            &mut objects.gap,
        )?;
        Ok(objects)
    }

    /// Unless it is `multiplexed`, a page loads as in HTTP/1.1: on six connections, one request at
    /// a time on each.
    fn page(&self, multiplexed: bool) -> Result<Page> {
        let Self { source, table, .. } = self;
        let sizes = table.sizes.iter().flat_map(|list| list.get_ref());
        let sizes = sizes.map(|size| source.whole_in_range("a size", size, OBJECT_BYTES));
        let sizes = sizes.collect::<Result<Vec<_>>>()?;
        if !(1..=MAX_PAGE_OBJECTS).contains(&sizes.len()) {
            return self.fail("a page needs sizes: a list of 1 to 1,000 object sizes in bytes");
        }
        let connections = source.whole("connections", &table.connections, 1..=64)?;
        let outstanding = source.whole("outstanding", &table.outstanding, 1..=1000)?;
        let mut page = Page::new(sizes);
        if !multiplexed {
            (page.connections, page.outstanding) = (6, 1);
        }
        page.connections = connections.map_or(page.connections, |n| n as usize);
        page.outstanding = outstanding.map_or(page.outstanding, |n| n as usize);
        self.repeats(&page.sizes, &mut page.count, &mut page.warm, &mut page.gap)?;
        Ok(page)
    }

    fn household(&self) -> Result<Household> {
        let Self { source, table, .. } = self;
        let usual = Household::new(0, 0);
        let chats = source.whole("chats", &table.chats, 1..=MAX_FLOWS)?;
        let most_fetches = Household::MAX_OPEN_FETCHES as u64;
        let fetches = source.whole("fetches", &table.fetches, 0..=most_fetches)?;
        let size = source.whole("fetch_size", &table.fetch_size, OBJECT_BYTES)?;
        let every_ms = source.number("fetch_every_ms", &table.fetch_every_ms, 1.0..=3_600_000.0)?;
        let count = |key, field| anyhow::Ok(source.whole(key, field, 0..=MAX_CALLS)?.unwrap_or(0));
        let video_mbit = source.number("video_mbit", &table.video_mbit, 0.01..=1000.0)?;
        let video = video_mbit.map_or(usual.video, Cadence::video);
        let key_frame = source.whole("key_frame_bytes", &table.key_frame_bytes, 0..=10_000_000)?;
        let webrtc_mbit = source.number("webrtc_mbit", &table.webrtc_mbit, 0.1..=50.0)?;
        let quic_cc = (table.quic_cc.as_ref())
            .map(|word| source.choice("quic_cc", word, &["cubic", "hystart"]));
        Ok(Household {
            quic: Load {
                downloads: count("quic_downloads", &table.quic_downloads)? as usize,
                uploads: count("quic_uploads", &table.quic_uploads)? as usize,
            },
            quic_cc: match quic_cc.transpose()? {
                Some("hystart") => QuicControl::HyStart,
                _ => usual.quic_cc,
            },
            webrtc: count("webrtc", &table.webrtc)? as usize,
            webrtc_mbit: webrtc_mbit.unwrap_or(usual.webrtc_mbit),
            calls: count("calls", &table.calls)? as usize,
            videos: count("videos", &table.videos)? as usize,
            video: Cadence {
                key_frame: (key_frame.unwrap_or(0) / video.size as u64) as u32,
                ..video
            },
            load: Load::check(source, &table.downloads, &table.uploads)?,
            chats: chats.map_or(usual.chats, |n| n as usize),
            fetches: fetches.map_or(usual.fetches, |n| n as usize),
            fetch_size: size.unwrap_or(usual.fetch_size),
            fetch_interval: every_ms.map_or(usual.fetch_interval, super::from_millis),
            settle: (self.seconds("settle_s", &table.settle_s, 0.0)?).unwrap_or(usual.settle),
            duration: (self.seconds("seconds", &table.seconds, 0.1)?).unwrap_or(usual.duration),
        })
    }

    fn burst(&self) -> Result<Burst> {
        let Self { source, table, .. } = self;
        let mut burst = Burst::default();
        let connections = source.whole("connections", &table.connections, 1..=MAX_FLOWS)?;
        burst.connections = connections.map_or(burst.connections, |n| n as usize);
        burst.size = (source.whole("size", &table.size, OBJECT_BYTES)?).unwrap_or(burst.size);
        let sizes = [burst.as_one_object().size];
        self.repeats(&sizes, &mut burst.count, &mut burst.warm, &mut burst.gap)?;
        Ok(burst)
    }

    fn dash(&self) -> Result<Dash> {
        let Self { source, table, .. } = self;
        let mut dash = Dash::default();
        for (key, field, least, value) in [
            ("seconds", &table.seconds, 0.1, &mut dash.duration),
            ("chunk_s", &table.chunk_s, 0.1, &mut dash.chunk),
            ("buffer_s", &table.buffer_s, 0.1, &mut dash.buffer),
            ("reservoir_s", &table.reservoir_s, 0.0, &mut dash.reservoir),
            ("cushion_s", &table.cushion_s, 0.1, &mut dash.cushion),
        ] {
            *value = self.seconds(key, field, least)?.unwrap_or(*value);
        }
        if let Some(list) = &table.bitrates_mbit {
            let rates = list.get_ref().iter();
            let rates = rates.map(|rate| source.in_range("a bit rate", rate, 0.01..=1000.0));
            dash.bitrates_mbit = rates.collect::<Result<_>>()?;
            dash.bitrates_mbit.sort_by(f64::total_cmp);
        }
        let Some(highest) = dash.bitrates_mbit.last() else {
            return self.fail("bitrates_mbit is empty");
        };
        if dash.buffer < dash.chunk {
            return self.fail("buffer_s must hold at least one chunk of chunk_s");
        }
        self.check_total(highest * 1e6 / 8.0 * dash.duration.max(dash.chunk).as_secs_f64())?;
        Ok(dash)
    }
}
