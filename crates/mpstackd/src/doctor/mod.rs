//! `mpstackd doctor`: what stands between this host and a working daemon.

mod links;

use anyhow::{Result, anyhow};
use mpstack::{
    Carrier, PathSpec,
    host::{Finding, Severity},
};

use crate::{
    config::{ClientSettings, RoleSettings, Settings},
    datagrams,
    log::printable,
    os::{diagnose, diagnose_lans},
};

/// One line of the report.
struct Check {
    severity: Severity,
    subject: String,
    detail: String,
    fix: Option<String>,
}

impl From<Finding> for Check {
    fn from(finding: Finding) -> Self {
        Self {
            severity: finding.severity,
            subject: finding.subject,
            detail: finding.detail,
            fix: finding.fix,
        }
    }
}

/// The report, and an error if the daemon could not run. It sends nothing.
pub fn examine(carrier: Carrier, paths: &[PathSpec]) -> (String, Result<()>) {
    let checks: Vec<_> = diagnose(carrier, paths)
        .into_iter()
        .map(Check::from)
        .collect();
    let (report, verdict) = report(&checks);
    let hint = "No link was tried. With --config FILE, the server is tried over each.\n";
    (report + hint, verdict)
}

/// Also tries a client's servers over each link, and fails if a link reaches none.
pub fn examine_settings(settings: &Settings) -> (String, Result<()>) {
    let carrier = settings.common.carrier.first();
    report(&match &settings.role {
        RoleSettings::Client(client) => check_client(carrier, client).0,
        RoleSettings::Server(server) => {
            let findings = diagnose(carrier, &[]).into_iter().map(Check::from);
            findings
                .chain((server.has_tunnel() && server.datagrams).then(check_ping))
                .collect()
        }
    })
}

fn check_client(carrier: Carrier, settings: &ClientSettings) -> (Vec<Check>, bool) {
    let findings = diagnose(carrier, &settings.paths());
    let mut checks: Vec<_> = findings.iter().cloned().map(Check::from).collect();
    checks.extend(
        diagnose_lans(&settings.transparent)
            .into_iter()
            .map(Check::from),
    );
    let may_send_datagrams =
        settings.needs_datagrams() || (settings.datagrams && !settings.servers.is_empty());
    if carrier == Carrier::Tun && may_send_datagrams {
        // They leave by the kernel's sockets on either carrier.
        let mut obstacles = diagnose(Carrier::Udp, &settings.paths());
        obstacles.retain(|it| it.severity != Severity::Ok && !findings.contains(it));
        checks.extend(obstacles.into_iter().map(|obstacle| Check {
            subject: format!("UDP on {}", obstacle.subject),
            ..obstacle.into()
        }));
    }
    let trials = links::try_all(carrier, settings).unwrap_or_else(|error| {
        vec![Check {
            severity: Severity::Error,
            subject: "links".into(),
            detail: format!("cannot be tried: {error:#}"),
            fix: None,
        }]
    });
    // A trial says more than that the link has an address.
    let is_tried = |check: &Check| trials.iter().any(|trial| trial.subject == check.subject);
    checks.retain(|check| check.severity != Severity::Ok || !is_tried(check));
    let is_reached = trials.iter().any(|it| it.severity != Severity::Error);
    checks.extend(trials);
    (checks, is_reached)
}

/// The report on a client, and whether any link reaches a server.
pub fn try_client(settings: &Settings) -> (String, bool) {
    let RoleSettings::Client(client) = &settings.role else {
        return Default::default();
    };
    let carrier = settings.common.carrier;
    let (mut checks, mut is_reached) = check_client(carrier.first(), client);
    if !is_reached
        && carrier.may_fall_back()
        && let (mut by_udp, true) = check_client(Carrier::Udp, client)
    {
        // The daemon falls back only once it has its TUN device.
        checks.retain(|it| it.severity == Severity::Error && !it.subject.starts_with("uplink"));
        is_reached = checks.is_empty();
        checks.append(&mut by_udp);
    }
    (report(&checks).0, is_reached)
}

fn check_ping() -> Check {
    let fix = "grant CAP_NET_RAW, or run `sysctl -w net.ipv4.ping_group_range='0 2147483647'`";
    let (severity, detail, fix) = match datagrams::can_ping() {
        true => (Severity::Ok, "this user may send it for clients", None),
        false => (
            Severity::Warning,
            "this user may not send it for clients",
            Some(fix.into()),
        ),
    };
    Check {
        severity,
        subject: "ping".into(),
        detail: detail.into(),
        fix,
    }
}

fn report(checks: &[Check]) -> (String, Result<()>) {
    let subjects = checks.iter().map(|check| check.subject.len());
    let width = subjects.max().unwrap_or(0);
    let mut report = String::new();
    for check in checks {
        let label = match check.severity {
            Severity::Ok => "ok",
            Severity::Warning => "warning",
            Severity::Error => "error",
        };
        report += &format!("{label:8} {:width$}  {}\n", check.subject, check.detail);
        if let Some(fix) = &check.fix {
            report += &format!("{:8} {:width$}  fix: {fix}\n", "", "");
        }
    }
    let errors = checks
        .iter()
        .filter(|check| check.severity == Severity::Error);
    let verdict = match errors.count() {
        0 => Ok(()),
        errors => Err(anyhow!("{errors} of {} checks failed", checks.len())),
    };
    (printable(&report), verdict)
}
