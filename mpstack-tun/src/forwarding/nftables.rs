//! Chains and rules from `nft -j`, as libnftables-json(5) describes them.

use std::collections::HashMap;
use std::io;

use serde_json::Value;

use super::{Action, Chain, Field, Rule, Table, Test};
use crate::addresses::NAME_PREFIX;
use crate::nft;

pub(super) fn parse(json: &str) -> io::Result<Vec<Chain>> {
    let objects = nft::parse(json)?;
    let mut rules: HashMap<_, Vec<Rule>> = HashMap::new();
    for rule in objects.iter().filter_map(|object| object.rule.as_ref()) {
        let chain = rules.entry((&rule.family, &rule.table, &rule.chain));
        chain
            .or_default()
            .extend(read_rule(rule).unwrap_or_default());
    }
    let is_dormant = |chain: &nft::Chain| {
        let mut tables = objects.iter().filter_map(|object| object.table.as_ref());
        tables.any(|table| {
            (&table.family, &table.name) == (&chain.family, &chain.table)
                && values(&table.flags).is_some_and(|flags| flags.iter().any(|f| f == "dormant"))
        })
    };
    let chains = objects.iter().filter_map(|object| object.chain.as_ref());
    let foreign = chains.filter(|chain| !chain.table.starts_with(NAME_PREFIX));
    let mut converted = Vec::new();
    for chain in foreign {
        let key = (&chain.family, &chain.table, &chain.name);
        converted.push(Chain {
            table: Table {
                family: chain.family.clone(),
                name: chain.table.clone(),
                is_legacy: false,
            },
            name: chain.name.clone(),
            is_hooked: chain.hook == "forward" && !is_dormant(chain),
            drops_by_policy: chain.policy == "drop",
            rules: rules.remove(&key).unwrap_or_default(),
        });
    }
    Ok(converted)
}

/// One rule for each verdict that it can give. `None` if it tests something that our typical
/// packet leaves open, such as a port.
fn read_rule(rule: &nft::Rule) -> Option<Vec<Rule>> {
    let accepts = rule.expr.last()?.get("accept").is_some();
    let mut tests = Vec::new();
    let make = |tests, action| Rule {
        label: format!("handle {}", rule.handle),
        tests,
        action,
    };
    for statement in &rule.expr {
        if let Some(action) = action(statement) {
            return Some(vec![make(tests, action)]);
        }
        let (kind, body) = statement.as_object()?.iter().next()?;
        match (kind.as_str(), body["name"].as_str()) {
            ("match", _) => {
                let negated = match body["op"].as_str()? {
                    "==" | "in" => false,
                    "!=" => true,
                    _ => return None,
                };
                tests.extend(read_tests(&body["left"], negated, &body["right"])?);
            }
            ("vmap", _) => {
                let branch = |entry: &Value| {
                    let own = read_tests(&body["key"], false, &entry[0])?;
                    Some(make([tests.clone(), own].concat(), action(&entry[1])?))
                };
                return body["data"]["set"].as_array()?.iter().map(branch).collect();
            }
            // nft hides the arguments of iptables' extensions. Before an ACCEPT, these two nearly
            // always ask for RELATED,ESTABLISHED.
            ("xt", Some("conntrack" | "state")) if accepts => {
                tests.push(Test::new(Field::State, "established"));
            }
            ("xt", Some("comment")) | ("counter" | "log" | "mangle" | "flow", _) => {}
            _ => return None,
        }
    }
    None
}

fn action(statement: &Value) -> Option<Action> {
    let (kind, body) = statement.as_object()?.iter().next()?;
    let target = || body["target"].as_str().map(str::to_owned);
    Some(match kind.as_str() {
        "accept" => Action::Accept,
        "drop" => Action::Drop,
        "reject" => Action::Reject,
        "xt" if body["name"] == "REJECT" => Action::Reject,
        "return" => Action::Return,
        "jump" => Action::Jump(target()?),
        "goto" => Action::Goto(target()?),
        _ => return None,
    })
}

fn read_tests(left: &Value, negated: bool, right: &Value) -> Option<Vec<Test>> {
    let (kind, body) = left.as_object()?.iter().next()?;
    let key = body["key"].as_str().or(body["field"].as_str())?;
    let field = match (kind.as_str(), key) {
        ("meta", "iif" | "iifname") => Field::Input,
        ("meta", "oif" | "oifname") => Field::Output,
        ("meta", "nfproto" | "protocol") => Field::Family,
        ("meta", "l4proto") | ("payload", "protocol" | "nexthdr") => Field::Protocol,
        ("ct", "state") => Field::State,
        ("payload", "saddr") => Field::Source,
        ("payload", "daddr") => Field::Destination,
        _ => return None,
    };
    let mut tests = vec![Test {
        field,
        negated,
        values: values(right)?,
    }];
    // A field of the ip header also asks for IPv4.
    let header = body["protocol"].as_str();
    tests.extend(header.map(|header| Test::new(Field::Family, header)));
    Some(tests)
}

/// `None` for a named set, a range or anything else that is no plain list.
fn values(value: &Value) -> Option<Vec<String>> {
    match value.get("set").unwrap_or(value) {
        Value::String(text) if !text.starts_with('@') => Some(vec![text.clone()]),
        Value::Number(number) => Some(vec![number.to_string()]),
        Value::Array(items) => {
            let lists: Option<Vec<_>> = items.iter().map(values).collect();
            lists.map(|lists| lists.concat())
        }
        other => {
            let prefix = &other["prefix"];
            Some(vec![format!(
                "{}/{}",
                prefix["addr"].as_str()?,
                prefix["len"]
            )])
        }
    }
}
