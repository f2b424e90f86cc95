//! Development tasks, run as `cargo xtask`.

mod install;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use xshell::{Shell, cmd};

const USAGE: &str = "\
Usage: cargo xtask TASK

  live-match [FLAGS]  Run the live match example, until Ctrl-C
  browser             Test that example, the console and the cross-origin checks, in
                      Chromium
  monitoring          Test the metrics, alerts and dashboard with Prometheus and its Redis exporter
  interop [COMMANDS]  Compare random commands with Redis 8.8 [default: 80000], then run real
                      client libraries through a failover
  archives            Test imports from Redis 8.8, and archives on a real S3 server
  grpc                Run grpcurl and the examples in Python and Rust against a cluster
  upgrade             Build the next cluster version, and test a rolling upgrade to it
  compose-config      Validate the Compose file, which needs no Docker engine
  deny                Check the dependencies' licences, sources and duplicate versions
  lint-clients        Lint the client programs in Java, Python, JavaScript and PHP
  kafka               Fetch Kafka's jars and compile its client, for `braid-lab bench-kafka`

The checks install what they need: under target/interop, and Debian's packages. Redis,
SeaweedFS, grpcurl, Compose and cargo-deny come from conda-forge, unless REDIS_SERVER, WEED,
GRPCURL, DOCKER_COMPOSE and CARGO_DENY point to binaries. Without npm, node-redis and ESLint
are skipped. Without Maven, Java is not linted.";

const CLIENT_PACKAGES: &[&str] = &[
    "php-cli",
    "php-psr-container",
    "php-redis",
    "php-symfony-event-dispatcher",
    "php-symfony-messenger",
    "php-symfony-redis-messenger",
];
const LIVE_MATCH_TARGETS: &[&str] = &["--bin", "braid", "--example", "live-match"];

fn main() -> Result<()> {
    let (arguments, shell) = (Vec::from_iter(std::env::args().skip(1)), Shell::new()?);
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("");
    // This executable is `debug/xtask` under the target directory, which may be relocated.
    let mut build_directory = std::env::current_exe()?;
    build_directory.pop();
    let tools_directory = build_directory.with_file_name("interop");
    shell.change_dir(root.join("tests/interop"));
    shell.set_var("PYTHONPYCACHEPREFIX", tools_directory.join("pycache"));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["live-match", ref flags @ ..] => run_live_match(&shell, &build_directory, flags),
        ["browser"] => run_browser_tests(&shell, &build_directory, &tools_directory),
        ["monitoring"] => run_monitoring_tests(&shell, &build_directory, &tools_directory),
        ["interop"] => run_interop_tests(&shell, &build_directory, &tools_directory, "80000"),
        ["interop", command_count] if command_count.parse::<u64>().is_ok() => {
            run_interop_tests(&shell, &build_directory, &tools_directory, command_count)
        }
        ["archives"] => run_archive_tests(&shell, &tools_directory),
        ["grpc"] => run_grpc_tests(&shell, &build_directory, &tools_directory),
        ["upgrade"] => run_upgrade_test(&shell, &build_directory, &tools_directory),
        ["compose-config"] => validate_compose_file(&shell, &root, &tools_directory),
        ["deny"] => check_dependencies(&shell, &root, &tools_directory),
        ["lint-clients"] => lint_clients(&shell, &tools_directory),
        ["kafka"] => {
            run_maven(&shell, &tools_directory, &["compile", "dependency:copy-dependencies"])
        }
        [] | ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => bail!("no such task: {}\n\n{USAGE}", arguments.join(" ")),
    }
}

fn run_live_match(shell: &Shell, build_directory: &Path, flags: &[&str]) -> Result<()> {
    build_targets(shell, LIVE_MATCH_TARGETS)?;
    let example = cmd!(
        shell,
        "{build_directory}/examples/live-match --braid {build_directory}/braid {flags...}"
    );
    // Replace this process, so that the shell prompt returns only after the example has cleaned up.
    Err(Command::from(example).exec().into())
}

fn validate_compose_file(shell: &Shell, root: &Path, tools_directory: &Path) -> Result<()> {
    let program = install::install_docker_compose(shell, tools_directory)?;
    shell.change_dir(root.join("deploy"));
    Ok(cmd!(shell, "{program} --profile monitoring config --quiet").run()?)
}

/// Skips the advisories check, because its database requires internet access.
fn check_dependencies(shell: &Shell, root: &Path, tools_directory: &Path) -> Result<()> {
    let program = install::install_cargo_deny(shell, tools_directory)?;
    shell.change_dir(root);
    Ok(cmd!(shell, "{program} --locked check licenses bans sources").run()?)
}

fn run_browser_tests(shell: &Shell, build_directory: &Path, tools_directory: &Path) -> Result<()> {
    install::install_debian_packages(shell, &["chromium"])?;
    let python_bin = install::install_python_packages(shell, tools_directory)?;
    build_targets(shell, LIVE_MATCH_TARGETS)?;
    Ok(cmd!(shell, "{python_bin}/python with_chromium.py {build_directory}/braid {build_directory}/examples/live-match")
        .run()?)
}

fn run_monitoring_tests(
    shell: &Shell,
    build_directory: &Path,
    tools_directory: &Path,
) -> Result<()> {
    let prometheus_bin = install::install_prometheus(shell, tools_directory)?;
    let python_bin = install::install_python_packages(shell, tools_directory)?;
    build_targets(shell, &["--bin", "braid"])?;
    Ok(cmd!(
        shell,
        "{python_bin}/python with_prometheus.py {build_directory}/braid {prometheus_bin}"
    )
    .run()?)
}

fn run_interop_tests(
    shell: &Shell,
    build_directory: &Path,
    tools_directory: &Path,
    command_count: &str,
) -> Result<()> {
    let redis = install::install_redis(shell, tools_directory)?;
    build_targets(shell, &["--all-targets"])?;
    cmd!(
        shell,
        "{build_directory}/braid-lab diff --commands {command_count} --redis-server {redis}"
    )
    .run()?;
    run_clients(shell, build_directory, tools_directory)
}

fn run_archive_tests(shell: &Shell, tools_directory: &Path) -> Result<()> {
    shell.set_var("REDIS_SERVER", install::install_redis(shell, tools_directory)?);
    shell.set_var("WEED", install::install_seaweedfs(shell, tools_directory)?);
    run_ignored_tests(shell, "archives::")
}

fn run_upgrade_test(shell: &Shell, build_directory: &Path, tools_directory: &Path) -> Result<()> {
    build_targets(shell, &["--bin", "braid", "--features", "braid-resp/next-version"])?;
    // The test's own build puts the current version back at the original path.
    let next_binary = shell.create_dir(tools_directory)?.join("braid-next");
    std::fs::rename(build_directory.join("braid"), &next_binary)?;
    shell.set_var("BRAID_NEXT_BINARY", next_binary);
    run_ignored_tests(shell, "upgrade::")
}

fn run_grpc_tests(shell: &Shell, build_directory: &Path, tools_directory: &Path) -> Result<()> {
    let python_bin = install::install_python_packages(shell, tools_directory)?;
    shell.set_var("PYTHONPATH", generate_python_stubs(shell, &python_bin, tools_directory)?);
    shell.set_var("PYTHON", python_bin.join("python"));
    shell.set_var("GRPCURL", install::install_grpcurl(shell, tools_directory)?);
    build_targets(shell, &["--example", "orders"])?;
    shell.set_var("RUST_EXAMPLE", build_directory.join("examples/orders"));
    run_ignored_tests(shell, "grpc::")
}

/// Generates the gRPC API's Python modules and type stubs. Returns their directory.
fn generate_python_stubs(
    shell: &Shell,
    python_bin: &Path,
    tools_directory: &Path,
) -> Result<PathBuf> {
    let stubs = shell.create_dir(tools_directory.join("stubs"))?;
    let plugins = ["mypy", "mypy_grpc"]
        .map(|name| format!("--plugin={}/protoc-gen-{name}", python_bin.display()));
    let outputs = ["python", "grpc_python", "mypy", "mypy_grpc"]
        .map(|name| format!("--{name}_out={}", stubs.display()));
    let protoc = cmd!(shell, "{python_bin}/python -m grpc_tools.protoc {plugins...} {outputs...}");
    protoc.args(["-I../../proto", "braid/v1/braid.proto"]).run()?;
    Ok(stubs)
}

fn run_ignored_tests(shell: &Shell, filter: &str) -> Result<()> {
    run_cargo(shell, "test", &["--test", "end-to-end", "--", "--ignored", filter])
}

fn build_targets(shell: &Shell, targets: &[&str]) -> Result<()> {
    run_cargo(shell, "build", targets)
}

/// Uses the features and environment of `cargo test --workspace`, so that both share one build.
fn run_cargo(shell: &Shell, subcommand: &str, arguments: &[&str]) -> Result<()> {
    let (cargo, _root) = (env!("CARGO"), shell.push_dir("../.."));
    let mut command = cmd!(shell, "{cargo} {subcommand} --workspace --locked {arguments...}");
    // `cargo run` sets these variables for xtask, and `ring` is rebuilt whenever they change.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|it| name.to_string_lossy().starts_with(it))
        {
            command = command.env_remove(name);
        }
    }
    Ok(command.run()?)
}

fn run_clients(shell: &Shell, build_directory: &Path, tools_directory: &Path) -> Result<()> {
    install::install_debian_packages(shell, CLIENT_PACKAGES)?;
    let python_path = install::install_python_packages(shell, tools_directory)?.join("python");
    let mut clients = vec![
        ("stream", python_path.clone(), Some("with_redis_py.py")),
        ("stream", python_path.clone(), Some("with_walrus.py")),
        ("stream", python_path.clone(), Some("with_faststream.py")),
        ("list", python_path.clone(), Some("with_faststream.py")),
        ("channel", python_path, Some("with_faststream.py")),
        ("stream", "php".into(), Some("with_phpredis.php")),
        ("delayed", "php".into(), Some("with_symfony_messenger.php")),
        ("stream", build_directory.join("with-redis-rs"), None),
    ];
    if let Some(modules) = install::install_npm_packages(shell, tools_directory, "node-redis")? {
        shell.set_var("NODE_PATH", modules);
        clients.push(("stream", "node".into(), Some("with_node_redis.js")));
    }
    for (queue, program, script) in clients {
        cmd!(shell, "{build_directory}/braid-lab interop --queue {queue} {program} {script...}")
            .run()?;
    }
    Ok(())
}

/// Runs Maven's `goals` on the Kafka benchmark's project.
fn run_maven(shell: &Shell, tools_directory: &Path, goals: &[&str]) -> Result<()> {
    let maven = cmd!(
        shell,
        "mvn -B -q -f ../kafka -Dbraid.build.directory={tools_directory}/kafka {goals...}"
    );
    maven.run().context("cannot build tests/kafka, which needs Maven and Java 25")
}

/// Checks the format, and compiles with every warning as an error.
fn lint_java(shell: &Shell, tools_directory: &Path) -> Result<()> {
    if let Err(error) = cmd!(shell, "mvn --version").read() {
        println!("Skipped linting Java: it needs Maven, but {error}");
        return Ok(());
    }
    run_maven(shell, tools_directory, &["spotless:check", "compile"])
}

fn lint_clients(shell: &Shell, tools_directory: &Path) -> Result<()> {
    lint_java(shell, tools_directory)?;
    install::install_debian_packages(shell, &["php-cli", "php-codesniffer"])?;
    let python_bin = install::install_python_packages(shell, tools_directory)?;
    let sources = [".", "../../examples/python"];
    cmd!(shell, "{python_bin}/ruff format --config pyproject.toml --check {sources...}").run()?;
    cmd!(shell, "{python_bin}/ruff check --config pyproject.toml {sources...}").run()?;
    let stubs = generate_python_stubs(shell, &python_bin, tools_directory)?;
    cmd!(shell, "{python_bin}/mypy {sources...}").env("MYPYPATH", stubs).run()?;
    cmd!(shell, "phpcs --standard=PSR12 --extensions=php .").run()?;
    let Some(modules) = install::install_npm_packages(shell, tools_directory, "ESLint")? else {
        return Ok(());
    };
    shell.set_var("NODE_PATH", &modules);
    // ESLint rejects paths outside its working directory.
    let _root = shell.push_dir("../..");
    let scripts =
        ["tests/interop", "examples/live-match/page", "crates/braid-http/src/console/assets"];
    let eslint = cmd!(shell, "{modules}/.bin/eslint --max-warnings 0 {scripts...}");
    Ok(eslint.args(["--config", "tests/interop/eslint.config.js"]).run()?)
}
