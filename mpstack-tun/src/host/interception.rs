//! Redirecting TCP to a transparent proxy's socket.

use socket2::Socket;

use super::rules::{InterceptRules, Origin, Verdict, indices};
use crate::Snapshot;
use crate::addresses::Family;

/// Rules in force, and the sockets that they redirect to.
#[derive(Debug)]
pub(super) struct Interception {
    pub rules: InterceptRules,
    /// Of the socket that takes connections.
    pub port: u16,
    pub closed_port: u16,
    /// Holds `closed_port` and never listens, so the kernel resets what is sent there.
    pub _closed: Socket,
}

impl Interception {
    /// Its chains, in nft's language.
    pub(super) fn script(&self, host: &Snapshot) -> String {
        // Conntrack also calls a connection new when it picks one up that is older than our table.
        let opening = "tcp flags & (syn | ack) != syn return\nmeta l4proto != tcp return";
        let port = self.port;
        let mut script = String::new();
        if let Some(links) = indices(self.rules.links(host)) {
            let rules = self.rules.script(Origin::Lan, host, |verdict| {
                format!("meta l4proto tcp redirect to :{}", self.port_for(verdict))
            });
            script += &format!(
                "chain intercept_{port} {{\ntype nat hook prerouting priority -101;\n\
                 iif != {links} return\n{opening}\n{rules}\n}}\n"
            );
        }
        if self.rules.takes_own_traffic() {
            // A socket that is bound to an interface reaches its own address, but not loopback.
            let to_itself = |verdict| {
                let rule = |family: Family| {
                    let (ip, port) = (family.keyword(), self.port_for(verdict));
                    format!("meta l4proto tcp dnat {ip} to {ip} saddr : {port}")
                };
                Family::BOTH.map(rule).join("\n")
            };
            let rules = self.rules.script(Origin::ThisHost, host, |verdict| {
                format!("goto own_{}", self.port_for(verdict))
            });
            for verdict in [Verdict::Take, Verdict::Refuse] {
                script += &format!(
                    "chain own_{} {{\n{}\n}}\n",
                    self.port_for(verdict),
                    to_itself(verdict)
                );
            }
            script += &format!(
                "chain intercept_own_{port} {{\ntype nat hook output priority -101;\n\
                 {opening}\n{rules}\n}}\n"
            );
        }
        script
    }

    fn port_for(&self, verdict: Verdict) -> u16 {
        match verdict {
            Verdict::Refuse => self.closed_port,
            _ => self.port,
        }
    }
}
