//! How to let the stack pass a firewall that a program manages. Such a program forgets or refuses
//! rules that are added behind its back.

use super::{Action, Chain};
use crate::addresses::NAME_PREFIX;

/// The fix in the terms of the program that made `chain`, if that is one which we know.
pub(super) fn fix(chain: &Chain) -> Option<String> {
    let jumps_to = |prefix: &str| {
        let mut actions = chain.rules.iter().map(|rule| &rule.action);
        actions.any(|action| matches!(action, Action::Jump(name) if name.starts_with(prefix)))
    };
    let devices = format!("{NAME_PREFIX}+");
    // Each of them passes established flows, so only what the stack opens needs a rule.
    if chain.table.name.starts_with("firewalld") || jumps_to("FORWARD_ZONES") {
        Some(format!(
            "run `firewall-cmd --permanent --zone=trusted --add-interface={devices}` and \
             `firewall-cmd --reload`"
        ))
    } else if chain.table.name == "fw4" {
        let settings =
            format!("src=* dest=* proto=all direction=in device={NAME_PREFIX}* target=ACCEPT");
        let set = |setting| format!("`uci set 'firewall.{NAME_PREFIX}.{setting}'`");
        let settings: Vec<_> = settings.split(' ').map(set).collect();
        Some(format!(
            "run `uci set firewall.{NAME_PREFIX}=rule`, {}, `uci commit firewall` and `fw4 reload`",
            settings.join(", ")
        ))
    } else if jumps_to("ufw") {
        Some(format!("run `ufw route allow in on {devices}`"))
    } else if jumps_to("DOCKER") && chain.drops_by_policy {
        let program = chain.iptables()?;
        Some(format!(
            "Docker set that policy: put \"ip-forward-no-drop\": true in /etc/docker/daemon.json \
             (Docker 28 or later), and run `{program} -P FORWARD ACCEPT`"
        ))
    } else {
        None
    }
}
