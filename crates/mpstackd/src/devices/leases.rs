//! The names that devices have given their DHCP server.

use std::{fs, net::IpAddr, path::PathBuf, time::SystemTime};

use crate::config::{Mac, text};

/// dnsmasq on OpenWrt, on Debian and in Pi-hole, then Kea and ISC's dhcpd.
const USUAL_FILES: [&str; 5] = [
    "/tmp/dhcp.leases",
    "/var/lib/misc/dnsmasq.leases",
    "/etc/pihole/dhcp.leases",
    "/var/lib/kea/kea-leases4.csv",
    "/var/lib/dhcp/dhcpd.leases",
];
/// The length of a label (RFC 1035 2.3.4).
const MAX_NAME: usize = 63;

#[derive(Debug, PartialEq)]
pub struct Lease {
    mac: Option<Mac>,
    ip: IpAddr,
    name: String,
}

#[derive(Default)]
pub struct Leases {
    /// Each file that exists, with the time of its last change and its size.
    read: Vec<(PathBuf, SystemTime, u64)>,
    leases: Vec<Lease>,
}

impl Leases {
    /// With no `files`, those of the usual servers.
    pub fn refresh(&mut self, files: &[PathBuf]) {
        let usual = USUAL_FILES.map(PathBuf::from);
        let files = if files.is_empty() { &usual } else { files };
        let version = |file: &PathBuf| {
            let found = fs::metadata(file).ok().filter(fs::Metadata::is_file)?;
            Some((file.clone(), found.modified().ok()?, found.len()))
        };
        let present = Vec::from_iter(files.iter().filter_map(version));
        if present != self.read {
            let contents = present.iter().flat_map(|(file, ..)| text::read(file));
            self.leases = contents.flat_map(|bytes| parse(&bytes)).collect();
            self.read = present;
        }
    }

    /// The latest lease counts. One for IPv6 names no hardware address.
    pub fn name(&self, mac: Option<Mac>, addresses: &[IpAddr]) -> Option<&str> {
        let by_mac = self
            .leases
            .iter()
            .rfind(|it| mac.is_some() && it.mac == mac);
        let by_address = || self.leases.iter().rfind(|it| addresses.contains(&it.ip));
        by_mac.or_else(by_address).map(|lease| &*lease.name)
    }
}

/// Reads the formats of dnsmasq, Kea and ISC's dhcpd.
pub fn parse(bytes: &[u8]) -> Vec<Lease> {
    let (text, mut leases) = (text::decode(bytes), Vec::new());
    let mut add = |ip: &str, mac: &str, name: &str| {
        let name: String = name.trim_end_matches('.').chars().take(MAX_NAME).collect();
        if let (Ok(ip), false) = (ip.parse(), name.is_empty() || name == "*") {
            leases.push(Lease {
                mac: mac.parse().ok(),
                ip,
                name,
            });
        }
    };
    let (mut block_ip, mut block_mac) = ("", "");
    for line in text.lines().map(|line| line.trim().trim_end_matches(';')) {
        let columns = Vec::from_iter(line.split(','));
        match (&Vec::from_iter(line.split_whitespace())[..], &columns[..]) {
            (["lease", ip, "{"], _) => (block_ip, block_mac) = (ip, ""),
            (["hardware", "ethernet", mac], _) => block_mac = mac,
            (["client-hostname", name @ ..], _) => {
                add(block_ip, block_mac, name.join(" ").trim_matches('"'))
            }
            (_, [ip, mac, _, _, _, _, _, _, name, ..]) if ip.parse::<IpAddr>().is_ok() => {
                add(ip, mac, name)
            }
            ([_, mac, ip, name, _], _) => add(ip, mac, name),
            _ => {}
        }
    }
    leases
}

#[test]
fn each_servers_file_gives_its_names() {
    let files = [
        "1777 02:00:00:00:00:07 192.168.1.7 tv 01:02\r\n1777 02:00:00:00:00:08 192.168.1.8 * *\r\nduid 00:01\r\n",
        "address,hwaddr,client_id,valid_lifetime,expire,subnet_id,fqdn_fwd,fqdn_rev,hostname,state\n\
         192.168.1.7,02:00:00:00:00:07,,3600,1777,1,0,0,tv.,0\n",
        "lease 192.168.1.7 {\n  starts 1 2026/05/04 20:15:00;\n  hardware ethernet 02:00:00:00:00:07;\n  client-hostname \"tv\";\n}\n",
    ];
    for file in files {
        let (mac, ip, name) = (
            Some(Mac([2, 0, 0, 0, 0, 7])),
            [192, 168, 1, 7].into(),
            "tv".into(),
        );
        assert_eq!(parse(file.as_bytes()), [Lease { mac, ip, name }], "{file}");
    }
}
