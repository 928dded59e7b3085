//! `mpstackd join`: makes this machine the client of the server that invited it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use toml::Value;

use super::{
    DEFAULT_CONFIG, Invitation, KeyFile, document::Document, folder_of, lan, say, service,
    service::Manager, uci,
};
use crate::{
    config::{self, ClientSettings, RoleSettings},
    doctor,
    tunnel::key::Key,
};

const HEAD: &str = "\
# The end with the uplinks. The keys are the flags of `mpstackd client --help`, with underscores.
# After a change, run `mpstackd reload`.
role = \"client\"
";
const TAIL: &str = "
#when_down = \"direct\"      # while the server does not answer, connect outside the tunnel

# Without any [[path]], every interface with a default route is used.
#[[path]]
#interface = \"wan1\"
#
#[[path]]
#interface = \"wwan*\"
#backup = true
#cap = \"20GB\"
";

#[derive(clap::Args)]
pub struct Join {
    /// Write this file, and start no service [default: /etc/mpstackd/mpstackd.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The LAN to bond; repeatable [default: the interfaces on which this machine is the router]
    #[arg(long, value_name = "IFACE")]
    transparent: Vec<String>,
    /// Bond this machine's own traffic [default: only if it has no LAN]
    #[arg(long)]
    transparent_host: bool,
    /// Give a config that exists the new server and key, and keep the rest of it
    #[arg(long)]
    replace: bool,
    /// Taken only to be refused without being quoted.
    #[arg(hide = true)]
    line: Vec<String>,
}

impl Join {
    pub fn run(self) -> Result<()> {
        ensure!(
            self.line.is_empty(),
            "the invitation is a secret, and other users can read a command's arguments; \
             run `mpstackd join` alone, and paste it when asked"
        );
        let path = std::path::absolute(self.config.clone().unwrap_or(DEFAULT_CONFIG.into()))?;
        let manager = Manager::find().filter(|_| self.config.is_none());
        let path = match manager {
            Some(Manager::Procd) if !path.exists() => {
                uci::join(&self.transparent, self.transparent_host, self.replace)?
            }
            _ => self.write(&path).map(|()| path)?,
        };

        say!("Trying each link:");
        let (report, is_reached) = doctor::try_client(&config::load(&path)?);
        say!("{report}");
        // A client that has no server takes the LAN offline.
        ensure!(
            is_reached,
            "no link reaches the server, so nothing was started; the settings are saved, \
             and `mpstackd join` with the same line tries again"
        );
        service::apply(&path, manager)
    }

    fn write(&self, path: &Path) -> Result<()> {
        let (file, mut document) = (path.display(), Document::open(path)?);
        let before = match document.settings()?.map(|settings| settings.role) {
            Some(RoleSettings::Client(client)) => Some(*client),
            Some(RoleSettings::Server(_)) => {
                bail!("{file} is a server's; run `join` on the client")
            }
            None => None,
        };
        let ways_in = self.ways_in(before.as_ref())?;
        let invitation = Invitation::ask()?;
        say!("Server: {}", invitation.server);
        let is_known = before.as_ref().is_some_and(|it| invitation.is_in(it));
        if before
            .as_ref()
            .is_some_and(|it| is_known && self.asks_nothing_new(it))
        {
            say!("{file} has this server and key already.");
            return Ok(());
        }
        ensure!(
            before.is_none() || self.replace,
            "{file} has other settings; add --replace to change its server and key, and keep the rest"
        );

        if before.is_none() {
            document.append(&format!("{HEAD}{TAIL}"));
        }
        for (key, value) in ways_in {
            document.set(key, value)?;
        }
        let key_file =
            (!is_known).then(|| KeyFile::create(folder_of(path), "tunnel", &invitation.key));
        let key_file = key_file.transpose()?;
        if let Some(key_file) = &key_file {
            document.set("key_file", &*key_file.name)?;
            document.set("server", invitation.server.to_string())?;
        }
        document.save()?;
        key_file.into_iter().for_each(KeyFile::keep);
        say!("Wrote the settings to {file}.");
        Ok(())
    }

    fn asks_nothing_new(&self, client: &ClientSettings) -> bool {
        (self.transparent.is_empty() || self.transparent == client.transparent)
            && (!self.transparent_host || client.transparent_host)
    }

    /// The keys to set, after showing what they mean. A client that has a tunnel keeps its own.
    fn ways_in(&self, before: Option<&ClientSettings>) -> Result<Vec<(&'static str, Value)>> {
        let interfaces = mpstack::host::interfaces().context("cannot list the interfaces")?;
        let is_asked = !self.transparent.is_empty() || self.transparent_host;
        if !is_asked && before.is_some_and(|client| !client.servers.is_empty()) {
            return Ok(Vec::new());
        }
        let links = interfaces.iter().filter(|it| it.has_default_route);
        links.for_each(|link| say!("Link:   {}", lan::describe(link)));
        if cfg!(not(target_os = "linux")) {
            ensure!(!is_asked, "the transparent modes need Linux");
            say!(
                "Proxies on 127.0.0.1: SOCKS5 on 1080 and HTTP on 3128. The status page is on 4580."
            );
            let ports = [("admin", 4580), ("http_proxy", 3128), ("socks", 1080)];
            return Ok(ports.map(|(key, port)| (key, port.into())).into());
        }
        let named = |name: &String| {
            let found = interfaces.iter().find(|it| it.name == *name);
            found.with_context(|| {
                let all = Vec::from_iter(interfaces.iter().map(|it| &*it.name)).join(", ");
                format!("there is no interface called {name:?}; choose from {all}")
            })
        };
        let lans = match is_asked {
            true => self.transparent.iter().map(named).collect::<Result<_>>()?,
            false => lan::choose(&interfaces)?,
        };
        lans.iter()
            .for_each(|lan| say!("LAN:    {}", lan::describe(lan)));

        let mut keys = Vec::new();
        if self.transparent_host || lans.is_empty() {
            say!("This machine's own traffic will be bonded.");
            keys.push(("transparent_host", true.into()));
        }
        if !lans.is_empty() {
            keys.push((
                "transparent",
                Vec::from_iter(lans.iter().map(|it| &*it.name)).into(),
            ));
        }
        Ok(keys)
    }
}

impl Invitation {
    fn is_in(&self, client: &ClientSettings) -> bool {
        client.servers.iter().any(|server| {
            server.address == self.server
                && Key::load(&server.key_file).is_ok_and(|key| key == self.key)
        })
    }
}
