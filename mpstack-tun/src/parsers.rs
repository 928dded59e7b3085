//! What reads foreign bytes, free of I/O, for fuzz targets. It is no stable interface.

use crate::host::{nft, sysctls::Original};
pub use crate::netlink::parse_as_every_reply as netlink;
pub use crate::udp::frame::{Cause, Ends, Server};

/// Reads the output of `nft list chains`, and returns how many chains record a sysctl.
pub fn nft_chains(listing: &str) -> usize {
    let chains = nft::parse_chains(listing);
    let originals = chains.iter().map(|c| Original::from_chain_name(&c.name));
    originals.flatten().count()
}
