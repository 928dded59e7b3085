//! The filter table of iptables-legacy, which nft cannot see and which lists itself only as text.

use std::fs;
use std::process::Command;

use super::{Action, Chain, Field, Rule, Table, Test};

/// Nothing where the program is missing, or we lack the privilege to ask it.
pub(super) fn read() -> Vec<Chain> {
    let list = |family| {
        // Asking the program about a table that is not loaded would load it.
        let tables = fs::read_to_string(format!("/proc/thread-self/net/{family}_tables_names"));
        tables.ok()?.lines().find(|&table| table == "filter")?;
        let output = Command::new(format!("{family}tables-legacy"))
            .arg("-S")
            .output();
        Some(parse(
            family,
            &String::from_utf8_lossy(&output.ok()?.stdout),
        ))
    };
    ["ip", "ip6"]
        .into_iter()
        .filter_map(list)
        .flatten()
        .collect()
}

pub(super) fn parse(family: &str, listing: &str) -> Vec<Chain> {
    let mut chains: Vec<Chain> = Vec::new();
    let mut number = ("".to_owned(), 0);
    for words in listing.lines().filter_map(shlex::split) {
        match &words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["-P" | "-N", name, policy @ ..] => chains.push(Chain {
                table: Table {
                    family: family.to_owned(),
                    name: "filter".to_owned(),
                    is_legacy: true,
                },
                name: (*name).to_owned(),
                is_hooked: *name == "FORWARD",
                drops_by_policy: policy == ["DROP"],
                rules: Vec::new(),
            }),
            ["-A", name, arguments @ ..] => {
                let earlier = if number.0 == *name { number.1 } else { 0 };
                number = ((*name).to_owned(), earlier + 1);
                if let Some(chain) = chains.iter_mut().find(|chain| chain.name == *name) {
                    chain.rules.extend(read_rule(number.1, arguments));
                }
            }
            _ => {}
        }
    }
    chains
}

/// `None` if it tests something that our typical packet leaves open, such as a port.
fn read_rule(number: usize, mut words: &[&str]) -> Option<Rule> {
    let mut tests = Vec::new();
    let action = loop {
        let negated = *words.first()? == "!";
        let (&[option, value], rest) = words[negated.into()..].split_first_chunk()?;
        words = rest;
        let (field, value) = match (option, value) {
            ("-j", "ACCEPT") => break Action::Accept,
            ("-j", "DROP") => break Action::Drop,
            ("-j", "REJECT") => break Action::Reject,
            ("-j", "RETURN") => break Action::Return,
            ("-j", _) => break Action::Jump(value.to_owned()),
            ("-g", _) => break Action::Goto(value.to_owned()),
            ("-m", "comment" | "conntrack" | "state" | "tcp") | ("--comment", _) => continue,
            ("-i", _) => (Field::Input, value.replace('+', "*")),
            ("-o", _) => (Field::Output, value.replace('+', "*")),
            ("-p", _) => (Field::Protocol, value.to_owned()),
            ("-s", _) => (Field::Source, value.to_owned()),
            ("-d", _) => (Field::Destination, value.to_owned()),
            ("--ctstate" | "--state", _) => (Field::State, value.to_lowercase()),
            _ => return None,
        };
        tests.push(Test {
            field,
            negated,
            values: value.split(',').map(str::to_owned).collect(),
        });
    };
    Some(Rule {
        label: format!("number {number}"),
        tests,
        action,
    })
}
