//! Installs the tools that the tasks need, unless they are already installed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// Returns the path of `redis-server`.
pub fn install_redis(shell: &Shell, tools_directory: &Path) -> Result<PathBuf> {
    install_from_conda_forge(
        shell,
        &tools_directory.join("redis"),
        "redis-server=8.8",
        "redis-server",
        "REDIS_SERVER",
    )
}

/// Returns the path of `weed`, which includes an S3 server.
pub fn install_seaweedfs(shell: &Shell, tools_directory: &Path) -> Result<PathBuf> {
    install_from_conda_forge(
        shell,
        &tools_directory.join("seaweedfs"),
        "seaweedfs=4.18",
        "weed",
        "WEED",
    )
}

/// Returns the path of `grpcurl`.
pub fn install_grpcurl(shell: &Shell, tools_directory: &Path) -> Result<PathBuf> {
    install_from_conda_forge(
        shell,
        &tools_directory.join("grpcurl"),
        "grpcurl=1.9",
        "grpcurl",
        "GRPCURL",
    )
}

pub fn install_cargo_deny(shell: &Shell, tools_directory: &Path) -> Result<PathBuf> {
    install_from_conda_forge(
        shell,
        &tools_directory.join("cargo-deny"),
        "cargo-deny=0.19",
        "cargo-deny",
        "CARGO_DENY",
    )
}

pub fn install_docker_compose(shell: &Shell, tools_directory: &Path) -> Result<PathBuf> {
    let prefix = tools_directory.join("docker-compose");
    install_from_conda_forge(shell, &prefix, "docker-compose=5", "docker-compose", "DOCKER_COMPOSE")
}

/// Installs `package` under `prefix`, and returns the path of its `program`. If the environment
/// variable `variable` is set, returns its value instead and installs nothing.
fn install_from_conda_forge(
    shell: &Shell,
    prefix: &Path,
    package: &str,
    program: &str,
    variable: &str,
) -> Result<PathBuf> {
    match std::env::var_os(variable).map(PathBuf::from) {
        Some(path) if path.iter().count() > 1 => return Ok(std::path::absolute(path)?),
        Some(program_name) => return Ok(program_name),
        None => {}
    }
    let program = prefix.join("bin").join(program);
    if !program.exists() {
        let channel = ["--override-channels", "--channel", "conda-forge"];
        cmd!(shell, "micromamba create -q -y -p {prefix} {channel...} {package}")
            .run()
            .with_context(|| {
                format!("cannot install {package}; install micromamba, or set {variable}")
            })?;
    }
    Ok(program)
}

/// Installs requirements.txt into a virtual environment, and returns its `bin` directory.
pub fn install_python_packages(shell: &Shell, tools_directory: &Path) -> Result<PathBuf> {
    let environment = tools_directory.join("venv");
    let bin_directory = environment.join("bin");
    let read_version = |python: &Path| cmd!(shell, "{python} --version").read().ok();
    let is_current =
        read_version(&bin_directory.join("python")) == read_version("python3".as_ref());
    if !is_current || !bin_directory.join("pip").exists() {
        cmd!(shell, "python3 -m venv --clear {environment}")
            .run()
            .context("cannot create a Python environment; on Debian, install python3-venv")?;
    }
    cmd!(shell, "{bin_directory}/pip install -q --disable-pip-version-check -r requirements.txt")
        .run()?;
    Ok(bin_directory)
}

/// Installs the packages in package-lock.json, and returns their `node_modules` directory. If npm
/// or its registry is unavailable, prints that `step` is skipped and returns `None`.
pub fn install_npm_packages(
    shell: &Shell,
    tools_directory: &Path,
    step: &str,
) -> Result<Option<PathBuf>> {
    let probe = cmd!(shell, "npm view redis version --fetch-retries=0 --loglevel=error");
    if let Err(error) = probe.read() {
        println!("Skipped {step}: it needs npm and its registry, but {error}");
        return Ok(None);
    }
    let prefix = shell.create_dir(tools_directory.join("npm"))?;
    for file in ["package.json", "package-lock.json"] {
        shell.copy_file(file, &prefix)?;
    }
    let _directory_guard = shell.push_dir(&prefix);
    cmd!(shell, "npm ci --engine-strict --ignore-scripts --no-audit --no-fund").run()?;
    Ok(Some(prefix.join("node_modules")))
}

pub fn install_debian_packages(shell: &Shell, packages: &[&str]) -> Result<()> {
    let mut missing_packages = Vec::new();
    for &package in packages {
        let query = cmd!(shell, "dpkg-query --status {package}").ignore_status().ignore_stderr();
        let status =
            query.read().with_context(|| format!("cannot query Debian package {package}"))?;
        missing_packages.extend((!status.contains("ok installed")).then_some(package));
    }
    if !missing_packages.is_empty() {
        run_apt_get(shell, &["update"])?;
        run_apt_get(
            shell,
            &[&["install", "-y", "--no-install-recommends"], &missing_packages[..]].concat(),
        )?;
    }
    Ok(())
}

/// Returns the directory with the binaries of Prometheus and its Redis exporter. The Debian
/// packages are only extracted, because installing them would start services.
pub fn install_prometheus(shell: &Shell, tools_directory: &Path) -> Result<PathBuf> {
    let root = tools_directory.join("prometheus");
    if !root.exists() {
        let staging_directory = tools_directory.join("prometheus.partial");
        shell.remove_path(&staging_directory)?;
        let _directory_guard = shell.push_dir(shell.create_dir(&staging_directory)?);
        run_apt_get(shell, &["update"])?;
        cmd!(shell, "apt-get -qq download prometheus prometheus-redis-exporter").run()?;
        for package in shell.read_dir(".")? {
            cmd!(shell, "dpkg-deb --extract {package} .").run()?;
        }
        std::fs::rename(&staging_directory, &root)?;
    }
    Ok(root.join("usr/bin"))
}

fn run_apt_get(shell: &Shell, arguments: &[&str]) -> Result<()> {
    let sudo = (cmd!(shell, "id -u").read()? != "0").then_some("sudo");
    let apt = "env DEBIAN_FRONTEND=noninteractive apt-get -qq".split(' ');
    let apt: Vec<_> = sudo.into_iter().chain(apt).collect();
    let (program, apt) = (apt[0], &apt[1..]);
    Ok(cmd!(shell, "{program} {apt...} {arguments...}").run()?)
}
