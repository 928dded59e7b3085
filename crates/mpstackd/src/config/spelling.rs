//! How the config file spells values: as the flag's text, and repeated ones also as tables.

use std::{
    fmt::{self, Display},
    marker::PhantomData,
    str::FromStr,
};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, DeserializeOwned, value::MapAccessDeserializer},
};

use super::{
    Announced, Bypass, Cap, HostName, LocalAddress, Mapping, OnOff, Priority, Publish, Range, Rank,
    Role, Source, Uplink, WhenDown, as_text, uplink::UplinkTable,
};
use crate::net::{Destination, Ports, ServerPort};

macro_rules! serde_as_text {
    ($($name:ty),*) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                as_text::serialize(self, serializer)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                as_text::deserialize(deserializer)
            }
        }
    )*};
}
serde_as_text!(
    Role,
    OnOff,
    LocalAddress,
    Announced,
    Range,
    Destination,
    WhenDown,
    ServerPort,
    Ports,
    Cap,
    HostName,
    Bypass,
    Source,
    Rank
);

/// The value of a flag that may be repeated.
pub trait Repeated: FromStr<Err: Display> {
    type Table: DeserializeOwned + Into<Self>;
}

/// Reads an array of tables or of texts, or a single one of either.
pub fn list<'de, T: Repeated, D: Deserializer<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    List::deserialize(input).map(|list| list.0)
}

pub fn optional_list<'de, T: Repeated, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Vec<T>>, D::Error> {
    list(input).map(Some)
}

/// Writes a list of one as that value alone.
pub fn one_or_list<S: Serializer>(list: &[impl Serialize], out: S) -> Result<S::Ok, S::Error> {
    match list {
        [one] => one.serialize(out),
        _ => list.serialize(out),
    }
}

struct List<T>(Vec<T>);

impl<'de, T: Repeated> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self(Vec::new()))
    }
}

impl<'de, T: Repeated> de::Visitor<'de> for List<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("tables, or values in quotes")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        Ok(Self(vec![as_text::Text(PhantomData).visit_str(text)?]))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Self, A::Error> {
        Ok(Self(vec![
            T::Table::deserialize(MapAccessDeserializer::new(table))?.into(),
        ]))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Self(item)) = items.next_element()? {
            self.0.extend(item);
        }
        Ok(self)
    }
}

impl Repeated for Mapping {
    type Table = Self;
}

impl Repeated for Publish {
    type Table = Self;
}

impl Repeated for String {
    type Table = InterfaceTable;
}

impl Repeated for Uplink {
    type Table = UplinkTable;
}

impl Repeated for Range {
    type Table = RangeTable;
}

impl Repeated for Destination {
    type Table = ServerTable;
}

impl Repeated for Announced {
    type Table = AnnouncedTable;
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RangeTable {
    cidr: Range,
}

impl From<RangeTable> for Range {
    fn from(table: RangeTable) -> Self {
        table.cidr
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AnnouncedTable {
    address: Announced,
}

impl From<AnnouncedTable> for Announced {
    fn from(table: AnnouncedTable) -> Self {
        table.address
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerTable {
    address: Destination,
}

impl From<ServerTable> for Destination {
    fn from(table: ServerTable) -> Self {
        table.address
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InterfaceTable {
    interface: String,
}

impl From<InterfaceTable> for String {
    fn from(table: InterfaceTable) -> Self {
        table.interface
    }
}

impl Repeated for HostName {
    type Table = NameTable;
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NameTable {
    name: HostName,
}

impl From<NameTable> for HostName {
    fn from(table: NameTable) -> Self {
        table.name
    }
}

impl Repeated for Priority {
    type Table = Self;
}

impl Repeated for Bypass {
    type Table = BypassTable;
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BypassTable {
    #[serde(alias = "domain", alias = "port", deserialize_with = "bypass_or_port")]
    cidr: Bypass,
}

/// Under the key `port`, a number needs no prefix.
fn bypass_or_port<'de, D: Deserializer<'de>>(input: D) -> Result<Bypass, D::Error> {
    let text: String = as_text::deserialize(input)?;
    let port = text.parse().map(Bypass::Port);
    port.or_else(|_| text.parse()).map_err(de::Error::custom)
}

impl From<BypassTable> for Bypass {
    fn from(table: BypassTable) -> Self {
        table.cidr
    }
}

impl Repeated for Source {
    type Table = SourceTable;
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SourceTable {
    #[serde(alias = "mac")]
    cidr: Source,
}

impl From<SourceTable> for Source {
    fn from(table: SourceTable) -> Self {
        table.cidr
    }
}
