//! Runs three Apache Kafka brokers as child processes on loopback, for comparisons with Braid.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tokio::net::TcpStream;

use crate::{Ports, Process, Sandbox, wait_until};

const BROKER_COUNT: u16 = 3;
const SHARED_PROPERTIES: &str = include_str!("kafka.properties");
/// Any 16 bytes in Base64.
const CLUSTER_ID: &str = "YnJhaWQtbGFiLWthZmthMQ";
/// The heap and collector settings of Kafka's own start script.
const BROKER_JVM_FLAGS: &[&str] = &[
    "-Xms1G",
    "-Xmx1G",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
];

/// The output directory of `cargo xtask kafka`, with Kafka's jars and the benchmark's client.
#[derive(Clone, Debug)]
pub struct KafkaInstallation(PathBuf);

impl KafkaInstallation {
    /// Uses `explicit_directory`, or else `interop/kafka` beside the current executable's directory.
    pub fn find(explicit_directory: Option<PathBuf>) -> Result<Self> {
        let default_directory = std::env::current_exe()?.with_file_name("../interop/kafka");
        let directory = std::path::absolute(explicit_directory.unwrap_or(default_directory))?;
        ensure!(
            directory.join("dependency/kafka-clients.jar").exists(),
            "{directory:?} has no Kafka jars; run `cargo xtask kafka`, or pass --kafka"
        );
        Ok(Self(directory))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KafkaMode {
    /// Kafka's default: a replica acknowledges a batch once it is in the page cache.
    PageCache,
    /// Every replica flushes each batch to disk, including batches of committed offsets.
    FlushPerBatch,
}

/// Each process is both a broker and a KRaft controller.
#[derive(Debug)]
pub struct Kafka {
    processes: Vec<Process>,
    installation: KafkaInstallation,
    /// The brokers' ports, followed by the controllers'.
    ports: Ports,
    pub sandbox: Sandbox,
}

impl Kafka {
    /// Starts the brokers, and waits until all accept connections.
    pub async fn start(installation: &KafkaInstallation, mode: KafkaMode) -> Result<Self> {
        let (sandbox, ports) = (Sandbox::new()?, Ports::reserve(2 * BROKER_COUNT)?);
        let mut kafka =
            Self { processes: Vec::new(), installation: installation.clone(), ports, sandbox };
        let mut broker_commands = Vec::new();
        for index in 0..BROKER_COUNT {
            let name = format!("kafka-{}", index + 1);
            let config_path = kafka.sandbox.path().join(format!("{name}.properties"));
            fs::write(&config_path, kafka.format_properties(index, &name, mode))?;
            kafka.format_storage(&name, &config_path).await?;
            let mut command = kafka.build_java_command();
            command.args(BROKER_JVM_FLAGS).arg("kafka.Kafka").arg(config_path);
            broker_commands.push((name, command));
        }
        for (name, mut command) in broker_commands {
            kafka.processes.push(kafka.sandbox.spawn(&name, &mut command)?);
        }
        for address in kafka.addresses() {
            let readiness = wait_until("a Kafka broker to accept connections", async || {
                kafka.processes.iter_mut().try_for_each(Process::check_running)?;
                Ok(TcpStream::connect(address).await.ok())
            });
            readiness.await.with_context(|| kafka.sandbox.read_log_tails())?;
        }
        Ok(kafka)
    }

    fn format_properties(&self, index: u16, data_directory: &str, mode: KafkaMode) -> String {
        let get_controller_address = |index| self.ports.address(BROKER_COUNT + index);
        let voters: Vec<_> = (0..BROKER_COUNT)
            .map(|index| format!("{}@{}", index + 1, get_controller_address(index)))
            .collect();
        let listeners = format!(
            "PLAINTEXT://{},CONTROLLER://{}",
            self.ports.address(index),
            get_controller_address(index)
        );
        let mut lines = vec![
            SHARED_PROPERTIES.to_owned(),
            format!("node.id={}", index + 1),
            format!("log.dirs={data_directory}"),
            format!("listeners={listeners}"),
            format!("advertised.listeners={listeners}"),
            format!("controller.quorum.voters={}", voters.join(",")),
        ];
        if mode == KafkaMode::FlushPerBatch {
            // The default of every topic's `flush.messages`.
            lines.push("log.flush.interval.messages=1".to_owned());
        }
        lines.join("\n")
    }

    async fn format_storage(&self, name: &str, config_path: &Path) -> Result<()> {
        let mut command = self.build_java_command();
        command
            .args(["kafka.tools.StorageTool", "format", "--cluster-id", CLUSTER_ID, "--config"])
            .arg(config_path);
        let mut process = self.sandbox.spawn(name, &mut command)?;
        let status = process.wait_for_exit().await?;
        ensure!(status.success(), "formatting {name} failed ({status})\n{}", process.read_log());
        Ok(())
    }

    /// Builds a `java` command with the installation's class path, and no main class.
    pub fn build_java_command(&self) -> Command {
        let mut command = self.sandbox.build_command(Path::new("java"));
        let class_path = format!("{0}/classes:{0}/dependency/*", self.installation.0.display());
        command.args(["-cp", &class_path, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]);
        command
    }

    /// The client address of each broker.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        (0..BROKER_COUNT).map(|index| self.ports.address(index)).collect()
    }
}
