//! Writing a table of ours, and finding out whether it still stands as written.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;

use super::{apply, parse, run};
use crate::netlink::Link;

/// After every chain that a firewall is likely to have, and before conntrack confirms the packet.
pub(crate) const LAST_PRIORITY: i32 = i32::MAX - 1000;

/// A table of the `inet` family.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Table {
    name: String,
    chains: Vec<Chain>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Chain {
    name: String,
    /// Empty unless it is a base chain.
    hook: String,
    rules: Vec<String>,
}

/// The table that the kernel was last given.
#[derive(Debug, Default)]
pub(crate) struct Installed(Option<Table>);

impl Table {
    pub(crate) fn new(name: String) -> Self {
        let chains = Vec::new();
        Self { name, chains }
    }

    pub(crate) fn chain(&mut self, name: &str, rules: impl IntoIterator<Item = String>) {
        self.hook(name, "", rules);
    }

    pub(crate) fn hook(
        &mut self,
        name: &str,
        hook: impl Into<String>,
        rules: impl IntoIterator<Item = String>,
    ) {
        self.chains.push(Chain {
            name: name.to_owned(),
            hook: hook.into(),
            rules: rules.into_iter().collect(),
        });
    }

    /// The name of an empty chain that tells it from any other version of the table.
    fn stamp(&self) -> String {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(self);
        format!("stamp_{hash:x}")
    }

    /// Replaces the table in one transaction.
    fn script(&self) -> String {
        let mut script = removal(&self.name);
        script += &format!(
            "table inet {} {{\nchain {} {{\n}}\n",
            self.name,
            self.stamp()
        );
        for Chain { name, hook, rules } in &self.chains {
            script += &format!("chain {name} {{\n{hook}\n{}\n}}\n", rules.join("\n"));
        }
        script + "}\n"
    }

    /// A flush takes rules away, and loading a saved ruleset adds some or changes the stamp.
    fn stands(&self) -> bool {
        let listing = run(&["--json", "list", "table", "inet", &self.name], "");
        let objects = listing.and_then(|json| parse(&json)).unwrap_or_default();
        let chains: Vec<_> = objects.iter().filter_map(|it| it.chain.as_ref()).collect();
        let rules = objects.iter().filter(|it| it.rule.is_some()).count();
        let mut tables = objects.iter().filter_map(|it| it.table.as_ref());
        let stamp = self.stamp();
        tables.all(|table| table.flags.is_null())
            && chains.len() == self.chains.len() + 1
            && chains.iter().any(|chain| chain.name == stamp)
            && rules == self.chains.iter().map(|it| it.rules.len()).sum::<usize>()
    }
}

impl Installed {
    /// Gives the kernel `table`, unless it has that already.
    pub(crate) fn update(&mut self, table: Table) -> io::Result<()> {
        if self.0.as_ref() != Some(&table) {
            apply(&table.script())?;
            self.0 = Some(table);
        }
        Ok(())
    }

    /// Puts the table back if somebody has changed it, and returns whether they had.
    pub(crate) fn repair(&mut self) -> io::Result<bool> {
        let Some(table) = self.0.take_if(|table| !table.stands()) else {
            return Ok(false);
        };
        tracing::warn!(
            "our firewall table {} was changed; putting it back",
            table.name
        );
        self.update(table).map(|()| true)
    }
}

/// Removes a table, whether or not it exists.
pub(crate) fn remove(name: &str) -> io::Result<()> {
    apply(&removal(name))
}

fn removal(name: &str) -> String {
    format!("add table inet {name}\ndelete table inet {name}\n")
}

/// The set of their indices, unless there are none.
pub(crate) fn indices<'a>(links: impl Iterator<Item = &'a Link>) -> Option<String> {
    set(links.map(|link| link.index.to_string()))
}

pub(crate) fn set(members: impl Iterator<Item = String>) -> Option<String> {
    let members: Vec<_> = members.collect();
    (!members.is_empty()).then(|| format!("{{ {} }}", members.join(", ")))
}
