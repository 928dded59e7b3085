//! The command line.

use std::{
    ffi::OsString,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use clap::{
    CommandFactory, Parser, Subcommand,
    error::{ContextKind, ErrorKind},
};
use mpstack::{Carrier, PathSpec};

use crate::{
    admin::{
        self,
        messages::{Reply, Request},
        remote::Daemon,
    },
    config::{
        self, ClientFlags, Common, Flags, LocalAddress, Role, RoleSettings, ServerFlags, Service,
        Settings,
    },
    daemon, doctor,
    history::{
        self,
        scenario::{self, Moment},
    },
    log::printable,
    os::DEFAULT_CONFIG,
    setup::{Invite, Join},
    tunnel::key::Key,
};

/// Bonds several internet uplinks with Multipath TCP
#[derive(Parser)]
#[command(name = "mpstackd", version)]
enum Command {
    /// On the server: add a client, and print the line with which it joins
    Invite(Invite),
    /// On the router: read that line from stdin, set up this end, and try each link
    Join(Join),
    /// Run the end that has several uplinks
    Client {
        #[command(flatten)]
        flags: Box<ClientFlags>,
        #[command(flatten)]
        common: Common,
    },
    /// Run the end that has a public address
    Server {
        #[command(flatten)]
        flags: Box<ServerFlags>,
        #[command(flatten)]
        common: Common,
    },
    /// Run as a config file says; SIGHUP or `reload` applies its changes
    Run {
        /// The TOML file
        #[arg(long, value_name = "FILE", default_value = DEFAULT_CONFIG)]
        config: PathBuf,
    },
    /// Check a config file and print the settings in effect
    Check {
        /// The TOML file
        #[arg(long, value_name = "FILE", default_value = DEFAULT_CONFIG)]
        config: PathBuf,
    },
    /// Write a new tunnel key, to be copied to both ends
    Keygen {
        /// Where to write it; an existing file is never replaced
        file: PathBuf,
    },
    /// Show the uplinks and connections of a running daemon
    Status {
        #[command(flatten)]
        which: Which,
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
        /// Write a stretch of a client's history there, as a scenario for `mpstack-lab sim`
        #[arg(long, value_name = "FOLDER", conflicts_with = "json")]
        scenario: Option<PathBuf>,
        /// Its start: 2h (ago), 2026-05-04T20:15:00+02:00 or seconds since 1970 [default: 10m before its end]
        #[arg(
            long,
            value_name = "TIME",
            requires = "scenario",
            allow_hyphen_values = true
        )]
        from: Option<Moment>,
        /// Its end [default: now]
        #[arg(
            long,
            value_name = "TIME",
            requires = "scenario",
            allow_hyphen_values = true
        )]
        to: Option<Moment>,
    },
    /// Have a running daemon read its config and key files again, and say what came of it
    Reload {
        #[command(flatten)]
        which: Which,
    },
    /// Measure each link of a running client, and all together
    Speedtest {
        #[command(flatten)]
        which: Which,
        /// Also measure links that are metered or have a cap
        #[arg(long)]
        metered: bool,
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
    },
    /// Check that this host can run the daemon, and say how to fix what is wrong
    Doctor {
        /// The carrier to check for: tun or udp
        #[arg(long, value_name = "NAME", default_value_t)]
        carrier: Carrier,
        /// An uplink to check [default: every interface with a default route]
        #[arg(long, value_name = "IFACE")]
        path: Vec<PathSpec>,
        /// Check for this config file, and try a client's server over each link
        #[arg(long, value_name = "FILE", conflicts_with_all = ["carrier", "path"])]
        config: Option<PathBuf>,
    },
    /// Lift the block that a killed client has left on its LAN or host (see --when-down)
    Unblock,
    /// Write the man pages or a shell's completions
    #[command(subcommand)]
    Generate(Generated),
}

/// Picks a running daemon, where this network namespace has more than one.
#[derive(clap::Args)]
struct Which {
    /// The daemon with this admin address; `status` asks there, so it may be another host's
    #[arg(long, value_name = "[ADDR:]PORT")]
    admin: Option<LocalAddress>,
    /// The daemon that runs with this config file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Which {
    fn find(&self) -> Result<Daemon> {
        let mut all = Daemon::all()?;
        if let Some(admin) = self.admin {
            let port = format!(":{}", admin.0.port());
            let is_admin = |it: &String| it.starts_with("admin=") && it.ends_with(&port);
            all.retain(|daemon| daemon.identity.listening.iter().any(is_admin));
            ensure!(
                !all.is_empty(),
                "no daemon on this host runs with --admin {admin}"
            );
        }
        if let Some(file) = &self.config {
            let real = |file: &Path| {
                file.canonicalize()
                    .or_else(|_| std::path::absolute(file))
                    .ok()
            };
            all.retain(|daemon| daemon.identity.config.as_deref().and_then(real) == real(file));
            ensure!(
                !all.is_empty(),
                "no daemon runs with the config {}",
                file.display()
            );
        }
        let mut all = all.into_iter();
        let first = all
            .next()
            .context("no daemon runs in this network namespace")?;
        if let Some(second) = all
            .next()
            .filter(|it| it.identity.role == first.identity.role)
        {
            let [first, second] = [first, second].map(|it| it.identity.listening.join(" "));
            bail!(
                "several daemons run here ({first}; {second}); pick one with --config or --admin"
            );
        }
        Ok(first)
    }

    fn status(&self, json: bool) -> Result<String> {
        if let Some(address) = self.admin {
            return admin::query(address.0, json);
        }
        let daemon = match self.find() {
            Ok(daemon) => daemon,
            Err(absent) => return admin::query(self.admin_in_config().ok_or(absent)?.0, json),
        };
        let status = match daemon.ask(&Request::Status)?.next().transpose()? {
            Some(Reply::Status(body)) => admin::present(body.as_bytes(), json),
            _ => None,
        };
        status.context("the daemon gave no status")
    }

    fn write_scenario(
        &self,
        folder: &Path,
        from: Option<Moment>,
        to: Option<Moment>,
    ) -> Result<()> {
        let to = to.map_or(history::now() as i64, |it| it.0);
        let from = from.map_or(to - scenario::DEFAULT_SECONDS, |it| it.0);
        ensure!(from < to, "--from is not before --to");
        let Some(Reply::History(links)) = self
            .find()?
            .ask(&Request::History { from, to })?
            .next()
            .transpose()?
        else {
            bail!("the daemon gave no history");
        };
        scenario::write(folder, links, from, to)?;
        print(&format!("{}\n", folder.join("scenario.toml").display()))
    }

    fn admin_in_config(&self) -> Option<LocalAddress> {
        let settings = config::load(self.config.as_deref()?).ok()?;
        let mut services = settings.services().iter();
        services
            .find(|it| matches!(it, Service::Admin(_)))?
            .address()
    }

    fn reload(&self) -> Result<()> {
        let Some(Reply::Reloaded(outcome)) =
            self.find()?.ask(&Request::Reload)?.next().transpose()?
        else {
            bail!("the daemon stopped during the reload");
        };
        for key in &outcome.needs_restart {
            eprintln!(
                "warning: the change to `{}` takes effect at the next start",
                printable(key)
            );
        }
        ensure!(outcome.problems.is_empty(), outcome.problems.join("\n"));
        Ok(())
    }
}

#[derive(Subcommand)]
enum Generated {
    /// Write one man page for each command
    Man {
        /// An existing folder
        folder: PathBuf,
    },
    /// Print a completion script
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let command = parse(&Vec::from_iter(std::env::args_os()));
    match command.unwrap_or_else(|error| error.exit()).run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

/// Says so if a flag is one of the other role's.
fn parse(arguments: &[OsString]) -> Result<Command, clap::Error> {
    Command::try_parse_from(arguments).map_err(|error| {
        let role = arguments
            .get(1)
            .and_then(|name| name.to_str()?.parse::<Role>().ok());
        let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string);
        match role
            .zip(flag)
            .filter(|_| error.kind() == ErrorKind::UnknownArgument)
        {
            Some((role, flag))
                if role
                    .other()
                    .has_key(&flag.trim_start_matches('-').replace('-', "_")) =>
            {
                clap::Error::raw(error.kind(), role.refuse(&flag) + "\n")
            }
            _ => error,
        }
    })
}

#[cfg(test)]
pub fn settings_of(line: &str) -> Result<Settings> {
    let arguments: Vec<_> = line.split_whitespace().map(OsString::from).collect();
    match parse(&arguments) {
        Ok(Command::Client { flags, common }) => Settings::from_flags(common, Flags::Client(flags)),
        Ok(Command::Server { flags, common }) => Settings::from_flags(common, Flags::Server(flags)),
        Ok(_) => bail!("it starts no daemon"),
        Err(error) => bail!(
            "{}",
            error.to_string().trim_start_matches("error: ").trim_end()
        ),
    }
}

impl Command {
    fn run(self) -> Result<()> {
        match self {
            Self::Invite(invite) => invite.run(print),
            Self::Join(join) => join.run(),
            Self::Client { flags, common } => {
                daemon::run(Settings::from_flags(common, Flags::Client(flags))?, None)
            }
            Self::Server { flags, common } => {
                daemon::run(Settings::from_flags(common, Flags::Server(flags))?, None)
            }
            Self::Run { config } => daemon::run(config::load(&config)?, Some(config)),
            Self::Check { config } => check(&config),
            Self::Keygen { file } => Key::random()?.save(&file),
            Self::Status {
                which,
                scenario: Some(folder),
                from,
                to,
                ..
            } => which.write_scenario(&folder, from, to),
            Self::Status { which, json, .. } => print(&which.status(json)?),
            Self::Reload { which } => which.reload(),
            Self::Speedtest {
                which,
                metered,
                json,
            } => print(&admin::speedtest::ask(&which.find()?, metered, json)?),
            Self::Doctor {
                carrier,
                path,
                config,
            } => {
                let (report, verdict) = match config {
                    Some(file) => doctor::examine_settings(&config::load(&file)?),
                    None => doctor::examine(carrier, &path),
                };
                print(&report).and(verdict)
            }
            Self::Unblock => crate::os::lift_blocks().context("cannot lift the block"),
            Self::Generate(Generated::Man { folder }) => {
                clap_mangen::generate_to(Self::command(), &folder)
                    .with_context(|| format!("cannot write to {}", folder.display()))
            }
            Self::Generate(Generated::Completions { shell }) => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "mpstackd", &mut script);
                print(&String::from_utf8_lossy(&script))
            }
        }
    }
}

fn check(file: &Path) -> Result<()> {
    let settings = config::load(file)?;
    if let Err(error) = daemon::check_keys(&settings) {
        let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
        if kind != Some(io::ErrorKind::PermissionDenied) {
            return Err(error);
        }
        eprintln!("warning: {error:#}");
    }
    if let RoleSettings::Client(client) = &settings.role {
        let mut interfaces = client.paths();
        interfaces.extend(client.transparent.iter().map(PathSpec::new));
        for absent in
            mpstack::host::absent_paths(&interfaces).context("cannot list the interfaces")?
        {
            eprintln!("warning: no interface matches {:?} now", absent.interface());
        }
    }
    print(&settings.to_string())
}

/// Unlike `print!`, does not panic when the reader has closed the pipe.
fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to stdout"),
    }
}
