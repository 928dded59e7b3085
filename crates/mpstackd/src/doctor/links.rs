//! Trying a client's servers over each of its links, on a stack of its own.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::Result;
use mpstack::{Carrier, Stack, UplinkState, UplinkStatus, host::Severity};
use tokio::{runtime, task::JoinSet, time::timeout};

use super::Check;
use crate::{
    config::{ClientSettings, Service},
    net::{Destination, Resolver},
    tunnel::{key::Key, try_server},
};

/// Time for a SYN to be sent three times (RFC 6298), and for a slow link's answer.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
struct Target {
    name: Destination,
    /// A tunnel's server has one, and the target of a `--forward` none.
    key: Option<Key>,
}

/// What a connection that worked has shown.
struct Answer {
    rtt: Duration,
    is_multipath: bool,
}

pub(super) fn try_all(carrier: Carrier, settings: &ClientSettings) -> Result<Vec<Check>> {
    let mut targets = Vec::new();
    for server in &settings.servers {
        let (name, key) = (server.address.clone(), Some(Key::load(&server.key_file)?));
        targets.push(Target { name, key });
    }
    for service in &settings.services {
        if let Service::Forward(mapping) = service {
            let (name, key) = (mapping.to.clone(), None);
            targets.push(Target { name, key });
        }
    }

    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let checks = runtime.block_on(async {
        let builder = Stack::builder().carrier(carrier).allow_absent_paths(true);
        let builder = settings
            .paths()
            .into_iter()
            .fold(builder, |b, path| b.path(path));
        let stack = builder.build().await?;
        let each = targets
            .into_iter()
            .map(|target| try_target(stack.clone(), target));
        let checks = tokio::select! {
            checks = in_order(each) => Ok(checks.into_iter().flatten().collect()),
            _ = tokio::signal::ctrl_c() => Err(io::Error::from(io::ErrorKind::Interrupted)),
        };
        stack.shutdown(Duration::from_secs(1)).await.and(checks)
    });
    // A name lookup that hangs must not hold up the report.
    runtime.shutdown_background();
    Ok(checks?)
}

/// Runs the tasks concurrently, and returns their results in the order given.
async fn in_order<T: Send + 'static>(
    tasks: impl Iterator<Item = impl Future<Output = T> + Send + 'static>,
) -> Vec<T> {
    let numbered = tasks
        .enumerate()
        .map(|(index, task)| async move { (index, task.await) });
    let mut outcomes = JoinSet::from_iter(numbered).join_all().await;
    outcomes.sort_by_key(|(index, _)| *index);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

async fn try_target(stack: Stack, target: Target) -> Vec<Check> {
    let name = &target.name;
    let addresses = match Resolver::new(stack.clone(), name.clone()).addresses().await {
        Ok(addresses) => addresses,
        Err(error) => return vec![failure(format!("server {name}"), error.to_string(), None)],
    };
    let uplinks = stack.uplinks();
    let each = uplinks.iter().map(|uplink| {
        try_link(
            stack.clone(),
            uplink.name.clone(),
            addresses.clone(),
            target.key.clone(),
        )
    });
    let outcomes = in_order(each).await;
    let mut answers = outcomes.iter().flatten();
    let (is_reached, speaks_mptcp) = (answers.clone().count() > 0, answers.any(|a| a.is_multipath));

    let judge = |(uplink, outcome): (&UplinkStatus, &io::Result<Answer>)| {
        let subject = format!("uplink {}", uplink.name);
        match outcome {
            Ok(answer) if answer.is_multipath || !speaks_mptcp => Check {
                severity: if speaks_mptcp {
                    Severity::Ok
                } else {
                    Severity::Warning
                },
                subject,
                detail: match speaks_mptcp {
                    true => format!("reaches {name} in {} ms", answer.rtt.as_millis()),
                    false => format!("reaches {name}, but no link gets MPTCP from it"),
                },
                fix: None,
            },
            Ok(_) => {
                let detail = format!("strips MPTCP on the way to {name}");
                let fix = "a tunnel gets past that inside UDP, unless an end has --carrier tun"
                    .to_owned();
                let severity = if target.key.is_some() {
                    Severity::Warning
                } else {
                    Severity::Error
                };
                Check {
                    severity,
                    ..failure(subject, detail, Some(fix))
                }
            }
            Err(error) => {
                let is_known = ![UplinkState::Up, UplinkState::Backup].contains(&uplink.state);
                let cause = uplink.cause.clone().filter(|_| is_known);
                let detail = format!(
                    "does not reach {name}: {}",
                    cause.unwrap_or(error.to_string())
                );
                let fix = match is_reached {
                    true => "another link does, so check this one's modem and plan",
                    false => {
                        "no link does, so check that the server runs, with its port open and the same --carrier and key"
                    }
                };
                failure(subject, detail, uplink.fix.clone().or(Some(fix.into())))
            }
        }
    };
    uplinks.iter().zip(&outcomes).map(judge).collect()
}

fn failure(subject: String, detail: String, fix: Option<String>) -> Check {
    Check {
        severity: Severity::Error,
        subject,
        detail,
        fix,
    }
}

/// Any one of the addresses will do.
async fn try_link(
    stack: Stack,
    uplink: String,
    addresses: Vec<SocketAddr>,
    key: Option<Key>,
) -> io::Result<Answer> {
    let attempt = |address| {
        let (stack, uplink, key) = (stack.clone(), uplink.clone(), key.clone());
        async move {
            let options = stack.options().peer_speaks_mptcp(key.is_some());
            let stream = stack.connect_through(&uplink, address, options).await?;
            let stats = stream.stats()?;
            if let Some(key) = key {
                try_server(stream, &key).await?;
            }
            io::Result::Ok(Answer {
                rtt: stats
                    .subflows
                    .first()
                    .map(|subflow| subflow.srtt)
                    .unwrap_or_default(),
                is_multipath: stats.multipath,
            })
        }
    };
    let mut attempts: JoinSet<_> = addresses.into_iter().map(attempt).collect();
    let mut failure = io::Error::from(io::ErrorKind::NetworkUnreachable);
    loop {
        match timeout(PATIENCE, attempts.join_next()).await {
            Ok(Some(outcome)) => match outcome? {
                Ok(answer) => return Ok(answer),
                // A missing address family is the least useful error, so any other replaces it.
                Err(error) if failure.kind() == io::ErrorKind::NetworkUnreachable => {
                    failure = error
                }
                Err(_) => {}
            },
            Ok(None) => return Err(failure),
            Err(_) => return Err(io::Error::new(io::ErrorKind::TimedOut, "nothing answers")),
        }
    }
}
