//! What a testbed needs from the machine, and how to get it.

use std::env;
use std::fs::OpenOptions;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};

/// Marks the copy of this process that runs in a user namespace, so that it starts no third.
const INSIDE: &str = "MPSTACK_LAB_USER_NAMESPACE";

/// Finds a program beside this executable (where cargo puts it), on `PATH` or in `sbin`.
pub fn find_tool(name: &str) -> Result<PathBuf> {
    let executable = env::current_exe().unwrap_or_default();
    let beside = executable.parent().map(|folder| match folder.parent() {
        Some(above) if folder.ends_with("deps") => above,
        _ => folder,
    });
    let path = env::var_os("PATH").unwrap_or_default();
    (beside.map(Path::to_owned).into_iter())
        .chain(env::split_paths(&path))
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|folder| folder.join(name))
        .find(|candidate| candidate.is_file())
        .ok_or_else(|| {
            let package = match name {
                "mpstackd" => {
                    return anyhow!(
                        "mpstackd is neither beside this program nor on PATH: \
                         build it with `cargo build --release --workspace`"
                    );
                }
                "ip" | "tc" | "ss" => "iproute2",
                "nft" => "nftables",
                "setpriv" | "unshare" => "util-linux",
                other => other,
            };
            anyhow!("`{name}` is missing: install the package {package}")
        })
}

/// Makes sure that this process can build testbeds. Without privilege it replaces the process
/// with a copy of itself in a user namespace, so call it first. The error names what is missing.
pub fn acquire_privilege() -> Result<()> {
    match privileged_copy()? {
        None => Ok(()),
        Some(mut copy) => Err(copy.args(env::args_os().skip(1)).exec().into()),
    }
}

/// Lets this process, and those it starts, open as many files as the hard limit allows.
pub fn raise_descriptor_limit() -> Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?)
}

/// Runs the body of a `#[test]` that builds testbeds, in a user namespace if it has to.
///
/// # Panics
///
/// If the body fails, or the machine allows no namespaces.
pub fn live_test(body: impl FnOnce() -> Result<()>) {
    super::process::IS_TEST.store(true, std::sync::atomic::Ordering::Relaxed);
    // When another test's program exits, SIGCHLD may wake any thread that has not blocked it, and a
    // socket call with a timeout then fails with EINTR (signal(7)).
    let _ = SigSet::from(Signal::SIGCHLD).thread_block();
    match privileged_copy() {
        Ok(None) => body().unwrap_or_else(|error| panic!("{error:?}")),
        Ok(Some(mut copy)) => {
            let current = thread::current();
            let test = current.name().expect("the harness names a test's thread");
            let output = copy
                .args(["--exact", test])
                .output()
                .expect("cannot run the test");
            let report = String::from_utf8_lossy(&output.stdout);
            assert!(report.contains("ok. 1 passed"), "{report}");
        }
        Err(error) => panic!("{error:#}"),
    }
}

/// A command that runs this program with the privilege that it lacks, if it lacks any.
fn privileged_copy() -> Result<Option<Command>> {
    for tool in ["ip", "nft", "setpriv"] {
        find_tool(tool)?;
    }
    OpenOptions::new()
        .read(true)
        .write(true)
        .open("/dev/net/tun")
        .context(
            "cannot open /dev/net/tun (run as root, or `sudo modprobe tun; sudo chmod 666 /dev/net/tun`)",
        )?;
    let probe = thread::spawn(|| unshare(CloneFlags::CLONE_NEWNET));
    if matches!(probe.join(), Ok(Ok(()))) {
        return Ok(None);
    }

    let unshare = find_tool("unshare")?;
    let in_user_namespace = |program: &Path| {
        let mut command = Command::new(&unshare);
        command.args(["--user", "--map-root-user", "--net"]);
        command.arg(program).env(INSIDE, "1");
        command
    };
    let allowed = env::var_os(INSIDE).is_none()
        && in_user_namespace(&find_tool("ip")?)
            .args(["link", "set", "lo", "up"])
            .stderr(Stdio::null())
            .status()?
            .success();
    ensure!(
        allowed,
        "cannot make network namespaces: run as root, give a container CAP_SYS_ADMIN and \
         CAP_NET_ADMIN, or allow unprivileged user namespaces (on Ubuntu, \
         `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`)"
    );
    Ok(Some(in_user_namespace(&env::current_exe()?)))
}
