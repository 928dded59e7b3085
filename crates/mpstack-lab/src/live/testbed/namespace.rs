//! One host of a testbed: a network namespace with no name in the file system.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, gettid};

use super::process::Process;
use super::requirements::find_tool;

type Job = Box<dyn FnOnce() + Send>;

/// A private network namespace. Clones share it.
///
/// A resident thread holds it open and is the parent of every process started in it. So the
/// namespace and those processes end with the last clone or with this process, however it dies.
#[derive(Clone, Debug)]
pub struct Namespace {
    resident: mpsc::Sender<Job>,
    thread_id: Pid,
    handle: Arc<File>,
}

impl Namespace {
    /// Makes a host with only a loopback device, which forwards nothing.
    pub fn new() -> Result<Self> {
        let namespace = Self::with_resident(move_to_new_namespace)?;
        // A new namespace copies its IPv4 settings from the machine's.
        for key in ["ip_forward", "conf.all.rp_filter", "conf.default.rp_filter"] {
            namespace.set_sysctl(&format!("net.ipv4.{key}"), "0")?;
        }
        if namespace.has_ipv6() {
            namespace.set_sysctl("net.ipv6.conf.default.accept_dad", "0")?;
        }
        namespace.ip("link set lo up")?;
        Ok(namespace)
    }

    /// The machine's own namespace, only to start programs and open sockets in.
    pub(in crate::live) fn of_this_machine() -> Result<Self> {
        Self::with_resident(|| Ok(()))
    }

    fn with_resident(move_in: fn() -> Result<()>) -> Result<Self> {
        let (resident, jobs) = mpsc::channel::<Job>();
        let (report, reported) = mpsc::channel();
        thread::Builder::new()
            .name("namespace".into())
            .spawn(move || {
                // Programs inherit this thread's mask, and some wait for their own children.
                let _ = SigSet::from(Signal::SIGCHLD).thread_unblock();
                let handle = move_in().and_then(|()| Ok(File::open("/proc/thread-self/ns/net")?));
                let _ = report.send((gettid(), handle));
                jobs.into_iter().for_each(|job| job());
            })?;
        let (thread_id, handle) = reported.recv()?;
        Ok(Self {
            resident,
            thread_id,
            handle: Arc::new(handle?),
        })
    }

    /// Runs `work` inside the namespace. Sockets and threads that it makes stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        thread::scope(|scope| {
            let inside = scope.spawn(|| {
                setns(&*self.handle, CloneFlags::CLONE_NEWNET)?;
                Ok(work())
            });
            inside
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Runs a short job on the resident thread, which is cheaper than [`Self::enter`].
    pub(super) fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = mpsc::channel();
        self.resident
            .send(Box::new(move || drop(answer.send(job()))))
            .map_err(|_| anyhow!("the namespace has ended"))?;
        Ok(answered.recv()?)
    }

    /// Starts a program and captures its output. It is ended when the [`Process`] is dropped.
    pub fn spawn(&self, program: &str, args: &[impl AsRef<str>]) -> Result<Process> {
        let mut command = Command::new(find_tool("setpriv")?);
        command
            .args(["--pdeathsig", "KILL"])
            .arg(find_tool(program)?)
            .args(args.iter().map(AsRef::as_ref))
            // No folder can be made there, so a daemon leaves the machine's own history alone.
            .env("STATE_DIRECTORY", "/dev/null")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let child = self.call(move || command.spawn())?;
        let child = child.with_context(|| format!("cannot start {program}"))?;
        Ok(Process::adopt(program, child, self.clone()))
    }

    /// Runs a command line, split at spaces and without a shell, and returns what it printed.
    pub fn run(&self, command_line: &str) -> Result<String> {
        self.run_with_input(command_line, "")
    }

    /// Runs `ip` commands, one a line, each without the leading `ip`.
    pub fn ip(&self, commands: &str) -> Result<()> {
        self.run_with_input("ip -batch -", commands).map(drop)
    }

    /// Applies an nftables script.
    pub fn nft(&self, script: &str) -> Result<()> {
        self.run_with_input("nft -f -", script).map(drop)
    }

    fn run_with_input(&self, command_line: &str, input: &str) -> Result<String> {
        let mut words = command_line.split_whitespace();
        let mut command = Command::new(find_tool(words.next().context("empty command")?)?);
        command
            .args(words)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = self.call(move || command.spawn())??;
        if let Some(mut stdin) = child.stdin.take() {
            // A command that stops reading has failed, and its own message says more.
            let _ = writeln!(stdin, "{input}");
        }
        let output = child.wait_with_output()?;
        ensure!(
            output.status.success(),
            "`{command_line}` failed: {}\n{input}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Sets a sysctl under `net.`, all of which are private to the namespace.
    pub fn set_sysctl(&self, key: &str, value: &str) -> Result<()> {
        ensure!(
            key.starts_with("net."),
            "{key} belongs to the whole machine"
        );
        let path = format!("/proc/sys/{}", key.replace('.', "/"));
        let text = value.to_owned();
        self.call(move || fs::write(path, text))?
            .with_context(|| format!("cannot set {key} to {value}"))
    }

    /// Joins this host to `peer` with a veth pair, whose ends are still down.
    pub fn add_veth(&self, name: &str, peer: &Namespace, peer_name: &str) -> Result<()> {
        self.ip(&format!(
            "link add {name} type veth peer name {peer_name} netns {}",
            peer.thread_id
        ))
    }

    /// The frames that an interface has carried, in bytes.
    pub fn interface_bytes(&self, interface: &str) -> Result<InterfaceBytes> {
        for line in self.read_proc_net("dev")?.lines() {
            if let Some((name, counters)) = line.split_once(':')
                && name.trim() == interface
                && let [received, _, _, _, _, _, _, _, sent, ..] =
                    counters.split_whitespace().collect::<Vec<_>>()[..]
            {
                return Ok(InterfaceBytes {
                    received: received.parse()?,
                    sent: sent.parse()?,
                });
            }
        }
        bail!("there is no interface {interface}")
    }

    /// Whether the kernel was booted with IPv6.
    pub fn has_ipv6(&self) -> bool {
        self.read_proc_net("if_inet6").is_ok()
    }

    pub(super) fn read_proc_net(&self, file: &str) -> Result<String> {
        let path = format!("/proc/self/task/{}/net/{file}", self.thread_id);
        fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))
    }
}

/// An interface's byte counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct InterfaceBytes {
    /// Bytes that arrived.
    pub received: u64,
    /// Bytes that left.
    pub sent: u64,
}

fn move_to_new_namespace() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET).context(
        "cannot make a network namespace: run as root, or allow unprivileged user namespaces",
    )?;
    // Containers may refuse the mount. Only programs that read /sys/class/net would notice.
    let _ = mount_own_sysfs();
    Ok(())
}

/// Makes /sys/class/net show this namespace's devices to the processes started here.
fn mount_own_sysfs() -> nix::Result<()> {
    const NONE: Option<&str> = None;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
    mount(Some("sysfs"), "/sys", Some("sysfs"), MsFlags::empty(), NONE)
}
