//! The programs that `bench` and `compare` start as separate processes, so that each has its own
//! processor time, memory and limit on open files.

mod relay;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::live::http::Responder;
use crate::live::testbed::{Namespace, Process};

/// A hidden command that runs until it is killed.
#[derive(Clone, Debug, clap::Subcommand)]
pub enum BenchHelper {
    /// A plain proxy between the kernel's TCP and MPTCP
    Relay {
        /// Accept MPTCP and open TCP, not the other way round
        #[arg(long)]
        server: bool,
        /// The congestion control of the MPTCP sockets
        #[arg(long)]
        cc: Option<String>,
        /// Where to listen and where to connect, in turns
        addresses: Vec<SocketAddr>,
    },
    /// A web server with one small response
    Respond {
        /// Where to listen
        address: SocketAddr,
    },
}

impl BenchHelper {
    /// Runs it.
    pub fn run(&self) -> Result<()> {
        match *self {
            Self::Relay {
                server,
                ref cc,
                ref addresses,
            } => relay::relay(server, cc.as_deref(), addresses),
            Self::Respond { address } => {
                let _responder = Responder::start(std::net::TcpListener::bind(address)?)?;
                println!("ready");
                loop {
                    std::thread::park();
                }
            }
        }
    }
}

pub(super) fn start(host: &Namespace, arguments: &str) -> Result<Process> {
    let this_program = std::env::current_exe()?;
    let this_program = this_program
        .to_str()
        .context("this program's path is not UTF-8")?;
    let arguments: Vec<_> = ["bench-helper"]
        .into_iter()
        .chain(arguments.split(' '))
        .collect();
    let helper = host.spawn(this_program, &arguments)?;
    helper.wait_for_line("ready", Duration::from_secs(10))?;
    Ok(helper)
}
