//! Hosts in network namespaces, connected by a bridge, with rate-limited links. Linux only.
//!
//! The bridge is in the lab's own namespace, so the machine's network is never modified. The
//! namespaces are anonymous, so each is destroyed when its last process exits.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::resolve_program_path;
use crate::{Process, Sandbox, wait_until};

const ISOLATED_ENV_VAR: &str = "BRAID_LAB_ISOLATED";
const BRIDGE_NAME: &str = "switch";
/// The queueing parameters of a rate-limited link's token bucket filter.
const TBF_OPTIONS: &str = "burst 16kb latency 50ms";

/// The IP address and network namespace of a server.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    pub ip: IpAddr,
    /// The PID of a process in the host's namespace, or `None` for the lab's own namespace.
    namespace_pid: Option<u32>,
}

impl Host {
    pub const LOCAL: Self = Self { ip: IpAddr::V4(Ipv4Addr::LOCALHOST), namespace_pid: None };

    /// Builds a [`Sandbox::build_command`] that runs in this host's namespace.
    pub fn build_command(&self, sandbox: &Sandbox, program: &Path) -> Command {
        let Some(pid) = self.namespace_pid else { return sandbox.build_command(program) };
        let mut command = sandbox.build_command(Path::new("nsenter"));
        command.args(["--net", "--target", &pid.to_string()]).arg(resolve_program_path(program));
        command
    }
}

/// The bridge in the lab's network namespace.
pub struct Bridge(());

impl Bridge {
    /// Re-executes this program in a new network namespace. Returns `Ok` only in that namespace.
    pub fn enter_namespace() -> Result<Self> {
        if std::env::var_os(ISOLATED_ENV_VAR).is_none() {
            let mut reexec_command = Command::new("unshare");
            if !rustix::process::geteuid().is_root() {
                reexec_command.arg("--map-root-user");
            }
            reexec_command
                .arg("--net")
                .arg(std::env::current_exe()?)
                .args(std::env::args_os().skip(1));
            return Err(reexec_command.env(ISOLATED_ENV_VAR, "1").exec())
                .context("cannot run util-linux's unshare");
        }
        let (sandbox, bridge_address) = (Sandbox::new()?, get_host_address(0));
        let setup_commands = [
            "ip link set lo up".to_owned(),
            format!("ip link add {BRIDGE_NAME} up type bridge"),
            // Without a fixed MAC address, the bridge uses a port's, and changes it on removal.
            format!("ip link set {BRIDGE_NAME} address 02:00:00:00:00:01"),
            format!("ip address add {bridge_address}/24 dev {BRIDGE_NAME}"),
        ];
        run_setup_commands(&sandbox, Host::LOCAL, &setup_commands).map(|()| Self(()))
    }

    /// Attaches `host_count` new hosts. Drop the previous network before creating another.
    pub async fn create_network(&self, host_count: u8) -> Result<Network> {
        let mut network =
            Network { hosts: vec![], namespace_processes: vec![], sandbox: Sandbox::new()? };
        run_setup_commands(
            &network.sandbox,
            Host::LOCAL,
            &[format!("ip neighbour flush dev {BRIDGE_NAME}")],
        )?;
        for host_number in 1..=host_count {
            network.add_host(host_number).await?;
        }
        Ok(network)
    }
}

pub struct Network {
    pub hosts: Vec<Host>,
    namespace_processes: Vec<Process>,
    sandbox: Sandbox,
}

impl Network {
    async fn add_host(&mut self, host_number: u8) -> Result<()> {
        let mut command = self.sandbox.build_command(Path::new("unshare"));
        let mut namespace_process =
            self.sandbox.spawn("host", command.args(["--net", "sleep", "infinity"]))?;
        let (pid, lab_namespace) = (namespace_process.pid(), fs::read_link("/proc/self/ns/net")?);
        wait_until("a new network namespace", async || {
            namespace_process.check_running()?;
            Ok((fs::read_link(format!("/proc/{pid}/ns/net"))? != lab_namespace).then_some(()))
        })
        .await?;
        let (host, bridge_port) = (
            Host { ip: get_host_address(host_number), namespace_pid: Some(pid) },
            get_bridge_port(&namespace_process),
        );
        let add_link_command = format!(
            "ip link add {bridge_port} up master {BRIDGE_NAME} type veth peer eth0 netns {pid}"
        );
        run_setup_commands(&self.sandbox, Host::LOCAL, &[add_link_command])?;
        let host_commands =
            [format!("ip address add {}/24 dev eth0", host.ip), "ip link set eth0 up".to_owned()];
        run_setup_commands(&self.sandbox, host, &host_commands)?;
        self.hosts.push(host);
        self.namespace_processes.push(namespace_process);
        Ok(())
    }

    /// Limits each host's egress and ingress to `mbit` Mbit/s.
    pub fn limit_bandwidth(&self, mbit: u32) -> Result<()> {
        let build_tc_command = |link: &str| {
            [format!("tc qdisc add dev {link} root tbf rate {mbit}mbit {TBF_OPTIONS}")]
        };
        for (&host, namespace_process) in self.hosts.iter().zip(&self.namespace_processes) {
            run_setup_commands(&self.sandbox, host, &build_tc_command("eth0"))?;
            run_setup_commands(
                &self.sandbox,
                Host::LOCAL,
                &build_tc_command(&get_bridge_port(namespace_process)),
            )?;
        }
        Ok(())
    }

    /// Reads the cumulative byte counter for each direction of each link.
    pub fn read_traffic_bytes(&self) -> Result<Vec<u64>> {
        let mut bytes = Vec::new();
        for namespace_process in &self.namespace_processes {
            let table = fs::read_to_string(format!("/proc/{}/net/dev", namespace_process.pid()))?;
            let row = table.lines().find_map(|line| line.trim_start().strip_prefix("eth0:"));
            // Each direction has eight counters, and the first is the byte count.
            for counter in
                row.context("a host has no eth0 interface")?.split_whitespace().step_by(8)
            {
                bytes.push(counter.parse()?);
            }
        }
        Ok(bytes)
    }
}

fn get_host_address(host_number: u8) -> IpAddr {
    Ipv4Addr::new(10, 0, 0, host_number + 1).into()
}

/// Returns the interface name of the bridge's end of a host's veth pair.
fn get_bridge_port(namespace_process: &Process) -> String {
    format!("host{}", namespace_process.pid())
}

fn run_setup_commands(sandbox: &Sandbox, host: Host, commands: &[String]) -> Result<()> {
    for line in commands {
        let mut words = line.split(' ');
        let program = Path::new(words.next().unwrap_or_default());
        let output = host.build_command(sandbox, program).args(words).output();
        let output = output.with_context(|| format!("cannot run `{line}`; install iproute2"))?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{line}` failed: {}", stderr.trim());
    }
    Ok(())
}
