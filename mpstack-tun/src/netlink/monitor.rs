//! Notice that the host's network configuration has changed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_sys::Socket;
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};

use super::{BUFFER_SIZE, attribute, messages};
use crate::addresses::NAME_PREFIX;

/// Every message about a table or its contents has the table's name as its first attribute.
const TABLE_NAME: u16 = 1;
const RULES_CHANGED: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;

/// A socket that becomes readable when the configuration changes.
///
/// It does not say what changed: comparing a fresh [`Snapshot`](crate::Snapshot) with what is
/// wanted stays correct when events are lost or come out of order.
#[derive(Debug)]
pub struct Monitor {
    socket: Socket,
    /// Picks the messages of interest by their type and payload.
    wants: fn(u16, &[u8]) -> bool,
}

impl Monitor {
    /// Watches links, addresses, routes, rules and forwarding switches. Needs no privilege.
    pub fn routing() -> io::Result<Self> {
        let groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV4_NETCONF,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
            libc::RTNLGRP_IPV6_NETCONF,
        ];
        Self::open(NETLINK_ROUTE, &groups, |_, _| true)
    }

    /// Watches for changes to the stacks' nftables tables. Reloading a firewall usually flushes
    /// them, and may bring back those of an earlier run.
    pub fn firewall() -> io::Result<Self> {
        let groups = [libc::NFNLGRP_NFTABLES as u32];
        Self::open(NETLINK_NETFILTER, &groups, |_, payload| {
            let name = payload.get(4..).and_then(|all| attribute(all, TABLE_NAME));
            name.is_some_and(|name| name.starts_with(NAME_PREFIX.as_bytes()))
        })
    }

    /// Watches for any change to nftables.
    pub fn firewall_rules() -> io::Result<Self> {
        Ok(Self {
            wants: |kind, _| kind == RULES_CHANGED,
            ..Self::firewall()?
        })
    }

    fn open(protocol: isize, groups: &[u32], wants: fn(u16, &[u8]) -> bool) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        groups
            .iter()
            .try_for_each(|&group| socket.add_membership(group))?;
        Ok(Self { socket, wants })
    }

    /// Empties the socket and tells whether anything of interest happened.
    pub fn drain(&self) -> bool {
        let mut buffer = Vec::with_capacity(BUFFER_SIZE);
        let mut changed = false;
        loop {
            buffer.clear();
            match self.socket.recv(&mut buffer, 0) {
                Ok(_) => {
                    changed |=
                        messages(&buffer).any(|m| (self.wants)(m.message_type(), m.payload()));
                }
                // Events were lost.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => changed = true,
                Err(_) => return changed,
            }
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
