//! How an interception's flows and packets are told from others.
//!
//! A flow has a conntrack label, since firewalls overwrite whole conntrack marks. A packet has a
//! mark only from the last chain before routing to the first one after it.

use crate::AddressPlan;

/// Clear of the bits that mwan3 and Kubernetes use.
pub(super) const MARK_BITS: u32 = 0xffff_0000;
const FIRST_MARK: u32 = 0x6d80_0000;

/// Set on a LAN's new flow if the process that would take it is running.
pub(super) const ALIVE_LABEL: u8 = 95;

/// The label of the flows that a slot has taken. They are the last 32 of conntrack's 128.
pub(super) fn label(plan: AddressPlan) -> u8 {
    ALIVE_LABEL + 1 + plan.slot
}

#[derive(Clone, Copy)]
pub(super) enum Mark {
    /// Leads to the device, or nowhere.
    Taken,
    /// Leads to the device, or else along the ordinary route.
    Offered,
    /// Has no ordinary route, and borrows one to pass the firewall.
    Unrouted,
}

impl Mark {
    /// The mask under which all of a slot's marks are equal.
    pub(super) const ANY: u32 = MARK_BITS << 2;
    /// The same for those that lead to the device.
    pub(super) const TO_DEVICE: u32 = MARK_BITS << 1;

    pub(super) fn value(self, plan: AddressPlan) -> u32 {
        FIRST_MARK | (u32::from(plan.slot) << 2 | self as u32) << MARK_BITS.trailing_zeros()
    }
}
