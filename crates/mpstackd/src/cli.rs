//! The command line.

use std::{
    io::{self, Write},
    net::SocketAddr,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use mpstack::{Carrier, PathSpec};

use crate::{
    admin,
    config::{self, LocalAddress, Role, Settings},
    daemon, doctor,
    log::printable,
    tunnel::key,
};

/// Bonds several internet uplinks with Multipath TCP
#[derive(Parser)]
#[command(name = "mpstackd", version)]
enum Command {
    /// Run the end that has several uplinks
    Client(Settings),
    /// Run the end that has a public address
    Server(Settings),
    /// Run as a config file says; SIGHUP reloads its paths, scheduler, keys and clients
    Run {
        /// The TOML file
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Check a config file and print the settings in effect
    Check {
        /// The TOML file
        #[arg(long, value_name = "FILE")]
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
        admin: Admin,
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
    },
    /// Measure each link of a running client, and all together
    Speedtest {
        #[command(flatten)]
        admin: Admin,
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
    /// Write the man pages or a shell's completions
    #[command(subcommand)]
    Generate(Generated),
}

/// Where a running daemon is.
#[derive(clap::Args)]
struct Admin {
    /// The daemon's admin address [default: the one in its config file]
    #[arg(long, value_name = "[ADDR:]PORT")]
    admin: Option<LocalAddress>,
    /// The daemon's config file
    #[arg(
        long,
        value_name = "FILE",
        default_value = "/etc/mpstackd/mpstackd.toml"
    )]
    config: PathBuf,
}

impl Admin {
    fn address(&self) -> Result<SocketAddr> {
        if let Some(address) = self.admin {
            return Ok(address.0);
        }
        let settings = config::load(&self.config).context("give --admin, or --config")?;
        let lacks = || format!("{} sets no `admin`", self.config.display());
        Ok(settings.admin.with_context(lacks)?.0)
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
    let command = Command::from_arg_matches(&definition().get_matches());
    match command.unwrap_or_else(|error| error.exit()).run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

/// Both roles share one set of flags; each one's help leaves out those of the other.
fn definition() -> clap::Command {
    let hide = |command: clap::Command, role: Role| {
        command.mut_args(|flag| {
            let is_foreign = role.owns(&flag);
            flag.hide(is_foreign)
        })
    };
    Command::command()
        .mut_subcommand("client", |command| hide(command, Role::Server))
        .mut_subcommand("server", |command| hide(command, Role::Client))
}

impl Command {
    fn run(self) -> Result<()> {
        match self {
            Self::Client(settings) => daemon::run(settings.with_role(Role::Client)?, None),
            Self::Server(settings) => daemon::run(settings.with_role(Role::Server)?, None),
            Self::Run { config } => daemon::run(config::load(&config)?, Some(config)),
            Self::Check { config } => check(&config),
            Self::Keygen { file } => key::create(&file),
            Self::Status { admin, json } => print(&admin::query(admin.address()?, json)?),
            Self::Speedtest {
                admin,
                metered,
                json,
            } => print(&admin::speedtest::ask(admin.address()?, metered, json)?),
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
            Self::Generate(Generated::Man { folder }) => {
                clap_mangen::generate_to(definition(), &folder)
                    .with_context(|| format!("cannot write to {}", folder.display()))
            }
            Self::Generate(Generated::Completions { shell }) => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut definition(), "mpstackd", &mut script);
                print(&String::from_utf8_lossy(&script))
            }
        }
    }
}

fn check(file: &Path) -> Result<()> {
    let settings = config::load(file)?;
    if let Err(error) = daemon::KeyFiles::read(&settings) {
        let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
        if kind != Some(io::ErrorKind::PermissionDenied) {
            return Err(error);
        }
        eprintln!("warning: {error:#}");
    }
    let mut interfaces = settings.paths();
    interfaces.extend(settings.transparent.iter().map(PathSpec::new));
    for absent in mpstack::host::absent_paths(&interfaces).context("cannot list the interfaces")? {
        eprintln!("warning: no interface matches {:?} now", absent.interface());
    }
    print(&toml::to_string(&settings)?)
}

/// Unlike `print!`, does not panic when the reader has closed the pipe.
fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to stdout"),
    }
}
