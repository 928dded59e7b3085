//! The `[tcp]` table: the behaviour of the older stacks on which the papers ran.

use serde::Deserialize;

/// How the simulated hosts differ from mpstack's defaults. The default changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Tcp {
    /// Whether each window is spread over the round trip.
    pub pacing: bool,
    /// Whether an idle subflow's window goes back to its start (RFC 2861).
    pub idle_reset: bool,
    /// Whether a connection starts from what earlier ones measured (RFC 9040).
    pub share_estimates: bool,
    /// Whether buffers without a fixed size start small and grow as those of Linux 3.18 did.
    pub linux_buffers: bool,
    /// Whether TCP Small Queues interrupt a burst on the nearest path.
    pub small_queues: bool,
    /// With `false`, the workload and its clock start with the first SYN.
    pub wait_for_joins: bool,
}

impl Tcp {
    /// What the stacks of all five papers had in common.
    pub const CLASSIC: Self = Self {
        pacing: false,
        idle_reset: true,
        share_estimates: false,
        linux_buffers: false,
        small_queues: false,
        wait_for_joins: true,
    };
}

impl Default for Tcp {
    fn default() -> Self {
        Self {
            pacing: true,
            idle_reset: false,
            share_estimates: true,
            ..Self::CLASSIC
        }
    }
}
