//! The `mpstack-lab` command.

use std::process::ExitCode;

use clap::Parser;
use mpstack_lab::{live, promise, reproduce, scenario, sim, sweep};

/// Compare Multipath TCP schedulers in simulation and on emulated links.
#[derive(Parser)]
#[command(name = "mpstack-lab", version)]
enum Command {
    /// Fetch over two emulated links through two real daemons, beside each link alone
    Demo {
        /// Run on loopback with the UDP carrier, as it does by itself without namespaces
        #[arg(long)]
        loopback: bool,
    },
    /// Run scenarios on real packets, beside Linux's TCP and MPTCP
    Compare(live::CompareArgs),
    /// Measure two daemons on bare links, beside Linux's MPTCP behind plain proxies
    Bench(live::BenchArgs),
    #[command(hide = true, subcommand)]
    BenchHelper(live::BenchHelper),
    /// Simulate a scenario with the real stack on a virtual clock
    Sim(sim::Args),
    /// Rerun the experiments of the five papers, beside their published results
    Reproduce(reproduce::Args),
    /// Simulate many random link sets or trace pairs, beside the best single path
    Sweep(sweep::Args),
    /// Look for households that are worse off with the bond than on one link alone
    Promise(promise::Args),
    /// List the built-in scenarios, or print one as a file to start from
    Scenarios {
        /// The scenario to print
        name: Option<String>,
    },
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Bench(args) => live::bench(&args),
        Command::BenchHelper(helper) => helper.run(),
        Command::Demo { loopback } => live::demo(loopback),
        Command::Compare(args) => live::compare(&args),
        Command::Sim(args) => sim::run(args),
        Command::Reproduce(args) => reproduce::run(&args),
        Command::Sweep(args) => sweep::run(args),
        Command::Promise(args) => promise::run(&args),
        Command::Scenarios { name } => scenario::print_built_in(name.as_deref()),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_closed_output(&error) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Whether stdout was closed, as in `mpstack-lab sim | head`, which needs no message. A broken pipe
/// elsewhere carries a context, so its chain is longer.
fn is_closed_output(error: &anyhow::Error) -> bool {
    let only = error
        .downcast_ref::<std::io::Error>()
        .filter(|_| error.chain().count() == 1);
    only.is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
}
