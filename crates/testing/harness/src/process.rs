//! Child processes and their temporary files. Both are cleaned up even if this process is killed.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::wait_until;

const LOG_TAIL_LINE_COUNT: usize = 40;

/// A temporary directory and a process group.
#[derive(Debug)]
pub struct Sandbox {
    /// The process group leader. It kills the group when its stdin closes, on drop or parent exit.
    group_leader: Child,
    /// Removes `directory` after `group_leader` exits, in case this process cannot.
    cleanup_process: Child,
    directory: TempDir,
}

impl Sandbox {
    pub fn new() -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("braid-lab-").tempdir()?;
        let build_shell = |script: &str| {
            let mut shell = Command::new("sh");
            shell.args(["-c", script]).process_group(0).stderr(Stdio::null());
            shell
        };
        let mut leader_command = build_shell("trap '' HUP; read -r _; kill -s KILL 0");
        let mut group_leader =
            leader_command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let cleanup_process = build_shell("read -r _; sleep 1; rm -rf -- \"$0\"")
            .arg(directory.path())
            .stdin(
                group_leader
                    .stdout
                    .take()
                    .context("the process group leader has no stdout pipe")?,
            )
            .stdout(Stdio::null())
            .spawn()?;
        Ok(Self { group_leader, cleanup_process, directory })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Builds a command that runs in the sandbox's directory and process group. Removes inherited
    /// `BRAID_*` environment variables, except for `BRAID_LOG`.
    pub fn build_command(&self, program: &Path) -> Command {
        let mut command = Command::new(resolve_program_path(program));
        command.current_dir(self.path()).process_group(self.group_leader.id().cast_signed());
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"BRAID_") && name != "BRAID_LOG" {
                command.env_remove(name);
            }
        }
        command
    }

    /// Spawns a [`Self::build_command`], with its stdout and stderr appended to `NAME.log`.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Result<Process> {
        let log_path = self.log_path(name);
        let log = File::options().create(true).append(true).open(&log_path)?;
        let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
        let child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        Ok(Process { name: name.to_owned(), child, log_path })
    }

    fn log_path(&self, name: &str) -> PathBuf {
        self.path().join(format!("{name}.log"))
    }

    /// Reads the combined output of all processes that were spawned as `name`.
    pub fn read_log(&self, name: &str) -> String {
        read_log_file(&self.log_path(name))
    }

    /// Reads the last lines of every log file, for a failure report.
    pub fn read_log_tails(&self) -> String {
        let files = fs::read_dir(self.path()).into_iter().flatten().flatten();
        let mut paths: Vec<_> = files.map(|file| file.path()).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
        paths.sort();
        paths.iter().map(|path| read_log_tail(path)).collect()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.read_log_tails());
        }
        // `wait` first closes the group leader's stdin.
        let _ = self.group_leader.wait();
        if fs::remove_dir_all(self.path()).is_ok() {
            let _ = rustix::process::kill_process_group(
                Pid::from_child(&self.cleanup_process),
                Signal::KILL,
            );
        }
        let _ = self.cleanup_process.wait();
    }
}

/// Makes a relative `program` path absolute, because the child has a different working directory.
/// A bare name is left for `PATH` lookup.
pub fn resolve_program_path(program: &Path) -> PathBuf {
    let absolute = std::path::absolute(program).ok().filter(|_| program.iter().count() > 1);
    absolute.unwrap_or_else(|| program.to_owned())
}

fn read_log_file(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn read_log_tail(path: &Path) -> String {
    let log = read_log_file(path);
    let lines: Vec<&str> = log.lines().collect();
    let tail = lines[lines.len().saturating_sub(LOG_TAIL_LINE_COUNT)..].join("\n");
    format!("--- {} ---\n{tail}\n", path.file_name().unwrap_or_default().display())
}

/// A child process that is killed on drop.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    log_path: PathBuf,
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn read_log(&self) -> String {
        read_log_file(&self.log_path)
    }

    /// Fails if the process has exited. The error includes the last lines of its log.
    pub fn check_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            None => Ok(()),
            Some(status) => {
                bail!("{} exited ({status})\n{}", self.name, read_log_tail(&self.log_path))
            }
        }
    }

    pub fn send_signal(&mut self, signal: Signal) -> Result<()> {
        // After the process is reaped, its PID may be reused.
        self.check_running()?;
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Waits for the process to exit.
    pub async fn wait_for_exit(&mut self) -> Result<ExitStatus> {
        let description = format!("{} to exit", self.name);
        let status = wait_until(&description, async || Ok(self.child.try_wait()?)).await;
        status.with_context(|| read_log_tail(&self.log_path))
    }

    /// Reads the current resident set size. Linux only.
    pub fn read_resident_bytes(&self) -> Result<u64> {
        self.read_memory_field("VmRSS:")
    }

    /// Reads the peak resident set size. Linux only.
    pub fn read_peak_resident_bytes(&self) -> Result<u64> {
        self.read_memory_field("VmHWM:")
    }

    /// Resets the peak resident set size to the current one. Linux only.
    pub fn reset_peak_resident_bytes(&self) -> Result<()> {
        const RESET_PEAK_REQUEST: &str = "5";
        let path = format!("/proc/{}/clear_refs", self.pid());
        fs::write(&path, RESET_PEAK_REQUEST).with_context(|| format!("cannot write {path}"))
    }

    fn read_memory_field(&self, field_name: &str) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let kib = status.lines().find_map(|line| line.strip_prefix(field_name)?.strip_suffix("kB"));
        Ok(kib.context("no resident size in /proc")?.trim().parse::<u64>()? << 10)
    }

    /// Reads the cumulative user and system time, including that of reaped children. Linux only.
    pub fn read_cpu_time(&self) -> Result<Duration> {
        /// `USER_HZ` is 100 in the Linux ABI, regardless of the kernel's internal tick rate.
        const CLOCK_TICK_INTERVAL: Duration = Duration::from_millis(10);
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid()))?;
        let (_, fields) = stat.rsplit_once(')').context("no process name in /proc")?;
        let ticks = fields.split_whitespace().skip(11).take(4).map(str::parse::<u32>);
        Ok(CLOCK_TICK_INTERVAL * ticks.sum::<Result<u32, _>>()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
