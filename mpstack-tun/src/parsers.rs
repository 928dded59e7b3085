//! What reads foreign bytes, free of I/O, for fuzz targets. It is no stable interface.

pub use crate::flow::parse_packets as captured;
#[cfg(target_os = "linux")]
pub use crate::netlink::parse_as_every_reply as netlink;
pub use crate::udp::frame::{Cause, Ends, Server};

/// Reads the output of `nft -j list ruleset`, follows its rules, and returns how many chains record
/// a sysctl.
#[cfg(target_os = "linux")]
pub fn nft_chains(listing: &str) -> usize {
    use crate::{forwarding::Ruleset, host::sysctls::Original, nft};

    if let Ok(ruleset) = Ruleset::from_nft(listing) {
        ruleset.obstacles([198, 19, 66, 0].into(), "mpstack0", "eth0", true);
    }
    let objects = nft::parse(listing).unwrap_or_default();
    let chains = objects.into_iter().filter_map(|object| object.chain);
    chains
        .filter_map(|c| Original::from_chain_name(&c.name))
        .count()
}
