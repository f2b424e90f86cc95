//! Runs grpcurl and the example programs against a cluster, as part of `cargo xtask grpc`.

use std::path::Path;

use braid_harness::Cluster;
use tokio::process::Command;

use super::{await_with_timeout, read_stored_rows, run_redis_command};
use crate::fixture::{self, assert_contains_all};

/// Runs the program named by the environment variable `variable`. Returns its output, or its stderr
/// if it failed.
async fn run_program(cluster: &Cluster, variable: &str, args: &[&str]) -> Result<String, String> {
    let program = std::env::var(variable).expect(variable);
    let mut command = Command::from(cluster.sandbox.build_command(Path::new(&program)));
    command.args(args).env("BRAID_PASSWORD", "sesame").kill_on_drop(true);
    fixture::convert_output(await_with_timeout(command.output()).await.unwrap())
}

#[tokio::test]
#[ignore = "needs grpcurl and Python; run by cargo xtask grpc"]
async fn grpcurl_and_example_programs_succeed() {
    let mut cluster = fixture::configure_cluster(3, &["--password-file", "password"]).await;
    std::fs::write(cluster.sandbox.path().join("password"), "sesame").unwrap();
    cluster.start_all().await.unwrap();
    let [first_address, second_address, third_address] =
        [0, 1, 2].map(|index| cluster.nodes[index].http_address.to_string());
    let redis = &mut cluster.nodes[0].connect().await.unwrap();
    run_redis_command(redis, "AUTH sesame").await;

    let run_grpcurl = async |args: &[&str]| {
        let flags = ["-plaintext", "-H", "authorization: Bearer sesame"];
        run_program(&cluster, "GRPCURL", &[&flags, args].concat()).await
    };
    let call_method =
        async |method: &str, body| run_grpcurl(&["-d", body, &first_address, method]).await;
    let services = ["braid.v1.Braid", "grpc.health.v1.Health", "grpc.reflection.v1."];
    assert_contains_all(&run_grpcurl(&[&first_address, "list"]).await.unwrap(), &services);
    let description =
        run_grpcurl(&[&first_address, "describe", "braid.v1.Braid.Append"]).await.unwrap();
    assert_contains_all(&description, &["// Appends a batch"]);
    let v1alpha_method = "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";
    let service_list = call_method(v1alpha_method, r#"{"list_services":""}"#).await.unwrap();
    assert_contains_all(&service_list, &services[..2]);
    assert_contains_all(
        &call_method("grpc.health.v1.Health/Check", "{}").await.unwrap(),
        &["\"SERVING\""],
    );
    assert_contains_all(
        &call_method("braid.v1.Braid/GetCluster", "{}").await.unwrap(),
        &["STATE_ACTIVE"],
    );

    let batch = r#"{"stream":"s","entries":[{"fields":[{"name":"dg==","value":"dGVh"}]}]}"#;
    let append_response = call_method("braid.v1.Braid/Append", batch).await.unwrap();
    let [(id, value)] = &read_stored_rows(redis, "s").await[..] else {
        panic!("{append_response}")
    };
    assert!(append_response.contains(id) && value == "tea");
    assert_contains_all(
        &call_method("braid.v1.Braid/Range", r#"{"stream":"s"}"#).await.unwrap(),
        &[id, "dGVh"],
    );
    let error = run_program(&cluster, "GRPCURL", &["-plaintext", &first_address, "list"])
        .await
        .unwrap_err();
    assert_contains_all(&error, &["Unauthenticated", "send the password"]);

    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/python/orders.py");
    for (variable, args) in
        [("PYTHON", &[script, &second_address][..]), ("RUST_EXAMPLE", &[&third_address])]
    {
        let stdout = run_program(&cluster, variable, args).await.unwrap();
        assert_eq!(
            [stdout.matches("saw ").count(), stdout.matches("packed ").count()],
            [3, 3],
            "{stdout}"
        );
        assert_contains_all(&stdout, &["tea", "milk", "scones"]);
    }
    assert_eq!(run_redis_command(redis, "XLEN orders").await, "6");
    assert_eq!(run_redis_command(redis, "XPENDING orders packers - + 9").await, "[]");
}
