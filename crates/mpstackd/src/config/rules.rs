//! The checks that both roles' settings go through.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::Service;

/// Writes a key as the user would have: as a flag, or as in the file.
pub type Spell = fn(&str) -> String;

/// Each key on the left is useless without one of those on the right.
pub type Needs = &'static [(&'static [&'static str], &'static [&'static str])];

/// The keys that the user has set.
pub struct Given(toml::Table, Spell);

impl Given {
    pub fn of(flags: &impl Serialize, spell: Spell) -> Result<Self> {
        Ok(Self(toml::Table::try_from(flags)?, spell))
    }

    pub fn check(&self, needs: Needs) -> Result<()> {
        for (keys, needed) in needs {
            if let Some(key) = self.any_of(keys) {
                let (key, either) = (self.1(key), self.either(needed));
                ensure!(self.any_of(needed).is_some(), "{key} needs {either}");
            }
        }
        Ok(())
    }

    /// A role carries `plain` Multipath TCP, or the `tunnel`, or both.
    pub fn check_purpose(&self, role: &str, plain: &str, tunnel: &str) -> Result<()> {
        let either = self.either(&[plain, tunnel]);
        ensure!(
            self.any_of(&[plain, tunnel]).is_some(),
            "a {role} needs {either}"
        );
        // Otherwise someone could take a forwarded port for an encrypted one.
        ensure!(
            self.0.contains_key(tunnel) || !self.0.contains_key("key_file"),
            "{} needs {}: {} is not encrypted",
            self.1("key_file"),
            self.1(tunnel),
            self.1(plain),
        );
        Ok(())
    }

    fn any_of<'a>(&self, keys: &[&'a str]) -> Option<&'a str> {
        keys.iter().copied().find(|&key| self.0.contains_key(key))
    }

    fn either(&self, keys: &[&str]) -> String {
        Vec::from_iter(keys.iter().copied().map(self.1)).join(" or ")
    }
}

pub fn within(spell: Spell, key: &str, value: usize, range: RangeInclusive<usize>) -> Result<()> {
    let (low, high) = (range.start(), range.end());
    ensure!(
        range.contains(&value),
        "{} is {value}; use {low} to {high}",
        spell(key)
    );
    Ok(())
}

pub fn check_addresses(services: &[Service]) -> Result<()> {
    let mut seen = Vec::new();
    for service in services {
        if let Some(address) = service.address().filter(|address| address.0.port() != 0) {
            let socket = (address, matches!(service, Service::ForwardUdp(_)));
            ensure!(
                !seen.contains(&socket),
                "two services would listen on {address}"
            );
            seen.push(socket);
        }
    }
    Ok(())
}
