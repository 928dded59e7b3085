//! The stacks that a comparison runs.

use std::time::Duration;

use mpstack_core::CongestionControl;
use mpstack_sched::SchedulerKind;

use crate::scenario::{PathSpec, Scenario};

/// A kind of contender, as the command line names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Linux's plain TCP, on each link alone
    Tcp,
    /// Linux's MPTCP at both ends; for many flows, behind a plain proxy at each
    Linux,
    /// mpstackd at both ends; for many flows, by --transparent and the tunnel
    Mpstack,
    /// mpstackd at both ends, by --forward and --expose for many flows too
    Forward,
    /// Linux's MPTCP at the client, mpstackd at the server
    LinuxClient,
    /// mpstackd at the client, Linux's MPTCP at the server
    LinuxServer,
}

impl Kind {
    pub fn has_daemon_client(self) -> bool {
        matches!(self, Self::Mpstack | Self::Forward | Self::LinuxServer)
    }

    pub fn has_daemon_server(self) -> bool {
        matches!(self, Self::Mpstack | Self::Forward | Self::LinuxClient)
    }

    pub fn has_daemon(self) -> bool {
        self.has_daemon_client() || self.has_daemon_server()
    }
}

/// How `mpstackd` is started. What is `None` is left to its default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub scheduler: Option<SchedulerKind>,
    pub cc: Option<CongestionControl>,
    /// More flags for both daemons.
    pub flags: String,
    /// The daemon's full path.
    pub program: Option<String>,
    /// Whether the tunnel carries UDP too.
    pub datagrams: bool,
}

impl Settings {
    pub fn program(&self) -> &str {
        self.program.as_deref().unwrap_or("mpstackd")
    }

    pub fn arguments(&self) -> String {
        let scheduler = self.scheduler.map(|name| format!("--scheduler {name} "));
        let cc = self.cc.map(|name| format!("--cc {name} "));
        scheduler.unwrap_or_default() + &cc.unwrap_or_default() + &self.flags
    }
}

/// One stack with its settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Contender {
    pub kind: Kind,
    /// The only path that it uses, if it does not use all.
    pub only_path: Option<usize>,
    pub settings: Settings,
    /// The congestion control of the kernel's sockets; `None` is the machine's default.
    pub linux_cc: Option<String>,
    /// Whether its web server writes a response's head and body in separate calls.
    pub split_head: bool,
}

impl Contender {
    pub fn label(&self, scenario: &Scenario) -> String {
        let mut daemon = String::from("mpstack");
        let scheduler = self.settings.scheduler.map(|name| name.to_string());
        for setting in scheduler
            .into_iter()
            .chain(self.settings.cc.map(|name| name.to_string()))
        {
            daemon = format!("{daemon} {setting}");
        }
        if let Some(path) = self.only_path {
            let stack = if self.kind == Kind::Tcp {
                "TCP"
            } else {
                &daemon
            };
            return format!("{stack} on {}", scenario.paths[path].name);
        }
        match self.kind {
            Kind::Tcp => "TCP".into(),
            Kind::Linux => "Linux MPTCP".into(),
            Kind::Mpstack => daemon,
            Kind::Forward => format!("{daemon}, no tunnel"),
            Kind::LinuxClient => format!("{daemon}, Linux client"),
            Kind::LinuxServer => format!("{daemon}, Linux server"),
        }
    }

    /// The most that it can carry, in Mbit/s.
    pub fn peak_mbit(&self, scenario: &Scenario) -> f64 {
        let rate = |path: &PathSpec| path.downlink(Duration::ZERO).sustained_mbit();
        match self.only_path {
            Some(path) => rate(&scenario.paths[path]),
            None => scenario.paths.iter().map(rate).sum(),
        }
    }
}

/// The kernel's name for a congestion control. Those that it lacks, such as the coupled ones, map
/// to Reno.
pub fn kernel_cc(cc: CongestionControl) -> &'static str {
    match cc {
        CongestionControl::Bbr => "bbr",
        CongestionControl::Cubic => "cubic",
        _ => "reno",
    }
}
