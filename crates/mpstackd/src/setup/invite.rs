//! `mpstackd invite`: gives a new client its key.

use std::{
    net::{Ipv6Addr, UdpSocket},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};

use super::{
    DEFAULT_CONFIG, Invitation, KeyFile, document::Document, folder_of, say, service,
    service::Manager, uci,
};
use crate::{
    config::{RoleSettings, ServerSettings, Service},
    net::Destination,
    tunnel::key::Key,
};

const MAX_NAME: usize = 48;
const HEAD: &str = "\
# The end with the public address. The keys are the flags of `mpstackd server --help`, with underscores.
# `mpstackd invite` adds a client. To revoke one, delete its table and run `mpstackd reload`.
role = \"server\"
";

#[derive(clap::Args)]
pub struct Invite {
    /// What the status and the config will call the client
    name: String,
    /// Where the client reaches this server; it listens on that port
    #[arg(long, value_name = "HOST:PORT")]
    address: Destination,
    /// Write this file, and start no service [default: /etc/mpstackd/mpstackd.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the line of a client that was invited before
    #[arg(long)]
    again: bool,
}

impl Invite {
    /// `print` gets the line even if the service does not start.
    pub fn run(self, print: impl FnOnce(&str) -> Result<()>) -> Result<()> {
        let Self { name, address, .. } = &self;
        ensure!(
            (1..=MAX_NAME).contains(&name.trim().chars().count())
                && !name.contains(char::is_control),
            "{name:?} is not a name of 1 to {MAX_NAME} characters on one line"
        );
        ensure!(
            !address.literal().is_some_and(|it| it.ip().is_unspecified()),
            "--address is what the client will dial, so give this server's public address or name"
        );
        ensure!(
            address
                .host()
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || ".-_:".contains(c)),
            "{:?} is not a host's name or address; write an international name in its xn-- form",
            address.host()
        );
        let path = std::path::absolute(self.config.clone().unwrap_or(DEFAULT_CONFIG.into()))?;
        let manager = Manager::find().filter(|_| self.config.is_none());
        let runs_from_uci = matches!(manager, Some(Manager::Procd)) && !path.exists();
        let is_a_client = runs_from_uci && uci::has_server();
        ensure!(
            !is_a_client,
            "/etc/config/mpstackd makes this machine a client; run `invite` on the server"
        );
        let key = self.enter(&path)?;
        // Before the line, since a `join` at the other end of a pipe tries it at once.
        let started = service::apply(&path, manager);
        let server = address.clone();
        say!("\nThis line is a secret. Run `mpstackd join` on the client, and paste it:\n");
        print(&(Invitation { server, key }.line() + "\n"))?;
        say!(
            "\nOpen port {} for TCP and UDP in this server's firewall and its provider's.",
            address.port()
        );
        started
    }

    /// Returns the client's key, once the config names it.
    fn enter(&self, path: &Path) -> Result<Key> {
        let (name, file) = (self.name.trim(), path.display());
        let mut document = Document::open(path)?;
        let server = match document.settings()?.map(|settings| settings.role) {
            Some(RoleSettings::Server(server)) => Some(server),
            Some(RoleSettings::Client(_)) => {
                bail!("{file} is a client's; run `invite` on the server")
            }
            None => None,
        };
        let mut grants = server.iter().flat_map(|server| &server.grants);
        let known = grants.find(|grant| grant.name == name);
        if self.again {
            let known = known.with_context(|| format!("{file} has no client named {name:?}"))?;
            return Key::load(&known.key_file);
        }
        ensure!(
            known.is_none(),
            "{file} already has a client named {name:?}; choose another name, or add --again to print its line"
        );

        if server.is_none() {
            document.append(HEAD);
        }
        let wanted = self.address.port();
        match server.as_ref().and_then(tunnel_port) {
            None => document.set("listen", every_address(wanted))?,
            Some(port) if port == wanted => {}
            Some(port) => say!(
                "warning: {file} listens on port {port}, so port {wanted} must be forwarded to that"
            ),
        }
        let stem = name.replace(|c: char| !c.is_alphanumeric(), "_");
        let key = Key::random()?;
        let key_file = KeyFile::create(folder_of(path), &stem, &key)?;
        document.push("client", &[("name", name), ("key_file", &key_file.name)])?;
        document.save()?;
        key_file.keep();
        say!("Added the client {name:?} to {file}.");
        Ok(key)
    }
}

fn tunnel_port(server: &ServerSettings) -> Option<u16> {
    server.services.iter().find_map(|service| match service {
        Service::Tunnel(address) => Some(address.0.port()),
        _ => None,
    })
}

/// `[::]` takes IPv4 too, but not on a kernel that has no IPv6.
fn every_address(port: u16) -> String {
    match UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)) {
        Ok(_) => format!("[::]:{port}"),
        Err(_) => format!("0.0.0.0:{port}"),
    }
}
