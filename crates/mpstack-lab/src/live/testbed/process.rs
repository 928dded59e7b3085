//! A child process inside a namespace: its output, its resources and its end.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
pub use nix::sys::signal::Signal;
use nix::unistd::Pid;

/// Older lines of output are forgotten.
const KEPT_LINES: usize = 2_000;

/// Whether this is a test, whose output the harness shows only if it fails.
pub(super) static IS_TEST: AtomicBool = AtomicBool::new(false);

/// A running program. Dropping it kills it, and prints its log for a test that fails.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    stdout: Arc<Output>,
    stderr: Arc<Output>,
    /// Keeps its namespace alive.
    _parent: Box<dyn Debug + Send + Sync>,
}

impl Process {
    pub(super) fn adopt(
        name: &str,
        mut child: Child,
        parent: impl Debug + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.to_owned(),
            stdout: Output::collect(child.stdout.take()),
            stderr: Output::collect(child.stderr.take()),
            child,
            _parent: Box::new(parent),
        }
    }

    /// The process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// What it has printed on stdout.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// What it has printed on stderr.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits until a line of stdout starts with `prefix`.
    pub fn wait_for_line(&self, prefix: &str, timeout: Duration) -> Result<()> {
        let found = |lines: &Lines| lines.kept.iter().any(|line| line.starts_with(prefix));
        if self.stdout.wait(timeout, found) {
            return Ok(());
        }
        self.stderr.wait(Duration::from_millis(200), |_| false);
        bail!("{} did not print `{prefix}`:\n{}", self.name, self.stderr())
    }

    /// Waits until a line of stderr contains `text`.
    pub fn wait_for_log(&self, text: &str, timeout: Duration) -> Result<()> {
        let found = |lines: &Lines| lines.kept.iter().any(|line| line.contains(text));
        if self.stderr.wait(timeout, found) {
            return Ok(());
        }
        bail!("{} did not log `{text}`:\n{}", self.name, self.stderr())
    }

    /// Sends a signal, unless it has already exited.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        if self.is_running() {
            nix::sys::signal::kill(self.pid(), signal)?;
        }
        Ok(())
    }

    /// Whether it has yet to exit.
    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits for it to exit. Its output is complete afterwards.
    pub fn wait(&mut self, timeout: Duration) -> Result<ExitStatus> {
        let deadline = Instant::now() + timeout;
        loop {
            if let Some(status) = self.child.try_wait()? {
                for output in [&self.stdout, &self.stderr] {
                    output.wait(Duration::from_secs(1), |_| false);
                }
                return Ok(status);
            }
            if Instant::now() > deadline {
                bail!("{} still runs after {timeout:?}", self.name);
            }
            thread::sleep(Duration::from_millis(5));
        }
    }

    /// Sends SIGTERM and waits for it to exit.
    pub fn terminate(&mut self) -> Result<ExitStatus> {
        self.signal(Signal::SIGTERM)?;
        self.wait(Duration::from_secs(60))
    }

    /// The processor time that it has used, in the kernel too.
    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(nix::time::clock_getcpuclockid(self.pid())?.now()?.into())
    }

    /// Its resident memory in bytes.
    pub fn resident_bytes(&self) -> Result<u64> {
        self.memory("VmRSS:")
    }

    /// The most resident memory that it has had, in bytes.
    pub fn peak_resident_bytes(&self) -> Result<u64> {
        self.memory("VmHWM:")
    }

    fn memory(&self, field: &str) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix(field));
        let line = line.with_context(|| format!("{} has exited", self.name))?;
        Ok(line.trim_end_matches("kB").trim().parse::<u64>()? * 1024)
    }

    /// How many file descriptors it has open.
    pub fn open_descriptors(&self) -> Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.id()))?.count())
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if IS_TEST.load(Ordering::Relaxed) {
            eprintln!("--- log of {} ---\n{}", self.name, self.stderr());
        }
    }
}

#[derive(Debug, Default)]
struct Lines {
    kept: VecDeque<String>,
    ended: bool,
}

#[derive(Debug, Default)]
struct Output {
    lines: Mutex<Lines>,
    changed: Condvar,
}

impl Output {
    fn collect(pipe: Option<impl Read + Send + 'static>) -> Arc<Self> {
        let output = Arc::new(Self::default());
        let writer = Arc::clone(&output);
        thread::spawn(move || {
            let lines = pipe
                .into_iter()
                .flat_map(|pipe| BufReader::new(pipe).split(b'\n'));
            for line in lines.map_while(Result::ok) {
                let mut lines = writer.lock();
                if lines.kept.len() == KEPT_LINES {
                    lines.kept.pop_front();
                }
                lines
                    .kept
                    .push_back(String::from_utf8_lossy(&line).into_owned());
                writer.changed.notify_all();
            }
            writer.lock().ended = true;
            writer.changed.notify_all();
        });
        output
    }

    fn lock(&self) -> MutexGuard<'_, Lines> {
        self.lines.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn text(&self) -> String {
        self.lock().kept.make_contiguous().join("\n")
    }

    /// Waits until `found` or the end of the output, and says whether it was found.
    fn wait(&self, timeout: Duration, found: impl Fn(&Lines) -> bool) -> bool {
        let (lines, _) = self
            .changed
            .wait_timeout_while(self.lock(), timeout, |lines| !lines.ended && !found(lines))
            .unwrap_or_else(PoisonError::into_inner);
        found(&lines)
    }
}
