//! Ports that a server lends to its clients.

use std::{
    fmt::{self, Display},
    num::NonZeroU16,
    ops::RangeInclusive,
    str::FromStr,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ServerPort {
    pub number: NonZeroU16,
    pub is_udp: bool,
}

impl FromStr for ServerPort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        let (number, protocol) = lower.split_once('/').unwrap_or((&lower, "tcp"));
        match (number.trim().parse(), protocol.trim()) {
            (Ok(number), protocol @ ("tcp" | "udp")) => Ok(Self {
                number,
                is_udp: protocol == "udp",
            }),
            _ => Err(format!("{text:?} is not a port such as 8100 or 8100/udp")),
        }
    }
}

impl Display for ServerPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}",
            self.number,
            if self.is_udp { "/udp" } else { "" }
        )
    }
}

/// Port numbers, for TCP and UDP alike.
#[derive(Clone, Default, PartialEq)]
pub struct Ports(Vec<RangeInclusive<NonZeroU16>>);

impl Ports {
    pub fn contains(&self, port: ServerPort) -> bool {
        self.0.iter().any(|range| range.contains(&port.number))
    }

    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<u16>> {
        (self.0.iter()).map(|range| range.start().get()..=range.end().get())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromStr for Ports {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = |part: &str| {
            let (first, last) = part.split_once(['-', '–']).unwrap_or((part, part));
            let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
            (!range.is_empty()).then_some(range)
        };
        let parts = text.split(',').filter(|part| !part.trim().is_empty());
        let ranges = parts.map(range).collect::<Option<_>>();
        let error = || format!("{text:?} is not a list of ports such as 2222, 8100-8109");
        ranges.map(Self).ok_or_else(error)
    }
}

impl Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self
            .0
            .iter()
            .map(|range| match (range.start(), range.end()) {
                (first, last) if first == last => first.to_string(),
                (first, last) => format!("{first}-{last}"),
            });
        f.write_str(&parts.collect::<Vec<_>>().join(", "))
    }
}
