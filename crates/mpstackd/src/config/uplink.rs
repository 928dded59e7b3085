//! One `--path`, and what its data costs.

use std::{
    fmt::{self, Display},
    str::FromStr,
};

use bytesize::ByteSize;
use mpstack::PathSpec;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::as_text;

/// Anything less is a size whose unit was forgotten.
const MIN_CAP: u64 = 1_000_000;
const MAX_LABEL: usize = 40;

#[derive(Clone, Serialize)]
#[serde(into = "UplinkTable")]
pub struct Uplink {
    pub spec: PathSpec,
    /// What the status calls it.
    pub name: Option<Label>,
    pub cap: Option<Cap>,
    pub reset_day: Option<ResetDay>,
}

impl Uplink {
    /// Whether this `--path` selects the stack's uplink called `name`, which for a further gateway
    /// is `INTERFACE via GATEWAY`.
    pub fn covers(&self, name: &str) -> bool {
        let interface = name.split(' ').next().unwrap_or(name);
        WildMatch::new(self.spec.interface()).matches(interface)
    }

    /// Whether it should see as little idle traffic as possible.
    pub fn is_spared(&self) -> bool {
        self.spec.is_metered() || self.spec.is_backup()
    }

    pub fn costs_by_the_byte(&self) -> bool {
        self.spec.is_metered() || self.cap.is_some()
    }
}

impl FromStr for Uplink {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split(',').map(str::trim);
        let spec = PathSpec::from_str(parts.next().unwrap_or(text));
        let mut uplink = Self {
            spec: spec.map_err(|error| error.to_string())?,
            name: None,
            cap: None,
            reset_day: None,
        };
        for option in parts {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            match (&*name.trim().to_ascii_lowercase(), value.trim()) {
                ("backup", "") => uplink.spec = uplink.spec.backup(true),
                ("metered", "") => uplink.spec = uplink.spec.metered(true),
                ("overflow", "") => uplink.spec = uplink.spec.overflow(true),
                ("interactive", "") => uplink.spec = uplink.spec.interactive(true),
                ("name", name) => uplink.name = Some(name.parse()?),
                ("cap", size) => uplink.cap = Some(size.parse()?),
                ("reset-day" | "reset_day", day) => uplink.reset_day = Some(day.parse()?),
                _ => {
                    return Err(format!(
                        "{text:?} is not NAME[,backup][,metered][,overflow][,interactive][,name=TEXT]\
                         [,cap=SIZE][,reset-day=N]; \
                         give each interface separately"
                    ));
                }
            }
        }
        Ok(uplink)
    }
}

/// A link's name for people.
#[derive(Clone, Serialize)]
pub struct Label(pub String);

impl FromStr for Label {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (1..=MAX_LABEL).contains(&text.chars().count()) && !text.contains(char::is_control) {
            true => Ok(Self(text.into())),
            false => Err(format!(
                "{text:?} is not a name of 1 to {MAX_LABEL} characters on one line"
            )),
        }
    }
}

impl<'de> Deserialize<'de> for Label {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        as_text::deserialize(input)
    }
}

/// In bytes.
#[derive(Clone, Copy)]
pub struct Cap(pub u64);

impl FromStr for Cap {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(ByteSize(bytes @ MIN_CAP..)) => Ok(Self(bytes)),
            _ => Err(format!(
                "{text:?} is not a size of 1 MB or more, such as 20GB or 1.5TB"
            )),
        }
    }
}

/// Exactly, so that it reads back the same.
impl Display for Cap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1_000_000_000, "GB"), (1_000_000, "MB")];
        let unit = units
            .into_iter()
            .find(|&(size, _)| self.0.is_multiple_of(size));
        let (size, unit) = unit.unwrap_or((1, "B"));
        write!(f, "{}{unit}", self.0 / size)
    }
}

/// A day of the month. A shorter month uses its last.
#[derive(Clone, Copy, Serialize)]
pub struct ResetDay(pub u8);

impl FromStr for ResetDay {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(day @ 1..=31) => Ok(Self(day)),
            _ => Err(format!("{text:?} is not a day of the month, from 1 to 31")),
        }
    }
}

impl<'de> Deserialize<'de> for ResetDay {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        as_text::deserialize(input)
    }
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct UplinkTable {
    #[serde(with = "as_text")]
    interface: PathSpec,
    #[serde(default)]
    backup: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    metered: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    overflow: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    interactive: bool,
    name: Option<Label>,
    cap: Option<Cap>,
    reset_day: Option<ResetDay>,
}

impl From<Uplink> for UplinkTable {
    fn from(uplink: Uplink) -> Self {
        Self {
            backup: uplink.spec.is_backup(),
            metered: uplink.spec.is_metered(),
            overflow: uplink.spec.is_overflow(),
            interactive: uplink.spec.is_interactive(),
            name: uplink.name,
            interface: uplink.spec.backup(false),
            cap: uplink.cap,
            reset_day: uplink.reset_day,
        }
    }
}

impl From<UplinkTable> for Uplink {
    fn from(table: UplinkTable) -> Self {
        let backup = table.backup || table.interface.is_backup();
        Self {
            spec: table
                .interface
                .backup(backup)
                .metered(table.metered)
                .overflow(table.overflow)
                .interactive(table.interactive),
            name: table.name,
            cap: table.cap,
            reset_day: table.reset_day,
        }
    }
}
