use std::collections::HashSet;
use std::path::Path;

use braid_harness::{Ports, Sandbox};

#[test]
fn port_reservations_do_not_overlap() {
    let reservations: Vec<_> = (0..60).map(|_| Ports::reserve(10).unwrap()).collect();
    let ports =
        reservations.iter().flat_map(|reservation| (0..10).map(|index| reservation.address(index)));
    assert_eq!(ports.collect::<HashSet<_>>().len(), 600);
}

#[tokio::test]
async fn dropping_sandbox_kills_processes_and_removes_directory() {
    let sandbox = Sandbox::new().unwrap();
    let directory = sandbox.path().to_owned();
    let mut child =
        sandbox.spawn("s", sandbox.build_command(Path::new("sleep")).arg("600")).unwrap();
    child.check_running().unwrap();
    drop(sandbox);
    assert!(!child.wait_for_exit().await.unwrap().success());
    assert!(!directory.exists());
}
