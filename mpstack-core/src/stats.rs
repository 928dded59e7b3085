//! Snapshots of what connections, addresses and the endpoint have done.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// The state of one connection.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConnectionStats {
    /// `false` once it has fallen back to plain TCP.
    pub multipath: bool,
    /// Whether DSS checksums are in use.
    pub checksum: bool,
    /// Bytes that the application wrote.
    pub bytes_written: u64,
    /// How many of them the peer has acknowledged.
    pub bytes_acked: u64,
    /// Bytes that arrived in order.
    pub bytes_received: u64,
    /// Bytes sent again under a new mapping: a scheduler's duplicates, and reinjections.
    pub duplicate_bytes: u64,
    /// The subflows that exist now, oldest first.
    pub subflows: Vec<SubflowStats>,
}

/// The state of one subflow.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SubflowStats {
    /// This host's end.
    pub local: SocketAddr,
    /// The peer's end.
    pub remote: SocketAddr,
    /// Whether it can carry data.
    pub state: SubflowState,
    /// Whether either end marked it as a backup.
    pub backup: bool,
    /// The smoothed round-trip time.
    pub srtt: Duration,
    /// The lowest recent round-trip time.
    pub min_rtt: Duration,
    /// The congestion window in bytes, of the whole path if that is shared.
    pub cwnd: u64,
    /// Bytes that are neither acknowledged nor taken for lost.
    pub in_flight: u64,
    /// Payload bytes in a full segment.
    pub mss: u64,
    /// Payload sent, with retransmissions.
    pub bytes_sent: u64,
    /// Payload that the subflow itself sent again.
    pub bytes_retransmitted: u64,
    /// Payload received.
    pub bytes_received: u64,
    /// How often an idle period or a timeout took the congestion window back to its start.
    pub window_resets: u64,
    /// The payload that it can carry from this end, in bits per second, once that has been measured.
    pub bandwidth: Option<u64>,
    /// The same for its whole path, which a group may share.
    pub capacity: Option<u64>,
    /// The share of segments from this end that its path has lately lost, from 0 to 1.
    pub loss: f64,
    /// The same without the guess that it starts from, once a hundred segments have been sent.
    pub measured_loss: Option<f64>,
    /// Whether its link is known to be metered.
    pub metered: bool,
    /// What its link is known to be kept for.
    pub reserve: crate::Reserve,
    /// The ID of the client's address (RFC 8684 3.2), which is the same at both ends. The address
    /// of the first subflow has 0.
    pub client_address_id: u8,
}

/// Whether a subflow can carry data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SubflowState {
    /// Its handshake is under way.
    Joining,
    /// It works.
    Active,
    /// It has stopped answering.
    Silent,
    /// It is shutting down.
    Closing,
}

/// What all connections together have seen of one local address.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AddressStats {
    /// The address.
    pub ip: IpAddr,
    /// Whether it works.
    pub health: Health,
    /// Whether it is used only when all others fail.
    pub backup: bool,
    /// The latest smoothed round-trip time of any of its subflows.
    pub rtt: Option<Duration>,
    /// Payload sent.
    pub bytes_sent: u64,
    /// Payload received.
    pub bytes_received: u64,
    /// Its established subflows.
    pub subflows: usize,
}

/// Whether a local address works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    /// Nothing has been tried yet.
    Unknown,
    /// Peers answer.
    Up,
    /// Nothing has arrived since something went unanswered.
    Silent,
    /// Something on its path removes or damages MPTCP's options.
    StripsMptcp,
    /// Its SYNs are reset, while those of another address are accepted.
    Refused,
    /// Its SYNs draw ICMP errors, while those of another address are accepted.
    Unreachable,
    /// The limit on subflows, here or at the peer, keeps it out of every connection.
    OverLimit,
    /// No connection's peer has an address of its family.
    WrongFamily,
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Counts of notable events since the endpoint was created.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            /// Every counter with its field's name.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name),)*].into_iter()
            }
        }

        impl std::ops::AddAssign for Counters {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

counters! {
    /// Packets dropped for a truncated or impossible header.
    malformed_packets,
    /// Packets dropped for an option of impossible length.
    malformed_options,
    /// Packets dropped for a wrong IP or TCP checksum.
    bad_checksums,
    /// Mappings whose DSS checksum was wrong.
    dss_checksum_failures,
    /// Joins and announcements with a wrong HMAC.
    hmac_failures,
    /// Outgoing connections that completed their handshake.
    connections_opened,
    /// Incoming connections that completed their handshake.
    connections_accepted,
    /// Connections refused at the limit.
    connections_refused,
    /// Connections that ended in a reset or timeout.
    connections_failed,
    /// Connections that could have used MPTCP and went on as plain TCP.
    fallbacks,
    /// Subflows added to a connection.
    joins,
    /// Joins that we turned down.
    joins_refused,
    /// Subflows reset because something on their path interfered.
    middlebox_resets,
    /// SYNs answered without keeping state (RFC 4987 3.6).
    syn_cookies,
    /// Retransmission timeouts.
    timeouts,
    /// Payload that a subflow sent again.
    retransmitted_bytes,
    /// Payload sent again under a new mapping.
    duplicate_bytes,
    /// Objects whose size the application declared.
    objects_declared,
}
