//! Tests that failed logins are throttled on every listener, and that valid logins still succeed.

use std::time::Duration;

use braid_harness::Node;
use futures_util::future::join_all;
use tokio::time::Instant;

use super::{PASSWORD, encode_basic_auth, log_in, start_authenticated_cluster, try_log_in};
use crate::fixture::assert_contains_all;
use crate::{grpc, web};

const GUESS_DURATION: Duration = Duration::from_secs(2);

/// Sends the wrong `password` on a new connection. `listener_index` is 0 for RESP, 1 for HTTP and 2
/// for gRPC.
async fn send_wrong_password(node: &Node, listener_index: usize, password: &str) {
    match listener_index {
        0 => {
            let error = try_log_in(node, password).await.err().unwrap();
            assert_contains_all(&format!("{error:#}"), &["WRONGPASS"]);
        }
        1 => {
            let authorization = format!("Authorization: Bearer {password}");
            assert_eq!(
                web::send_json_request(node, "GET /metrics", &[&authorization], "").await.0,
                401
            );
        }
        _ => {
            let mut request = tonic::Request::new(grpc::build_append_request("s", &["v"]));
            let authorization = encode_basic_auth("default", password).parse().unwrap();
            request.metadata_mut().insert("authorization", authorization);
            let status = grpc::create_stub(node).append(request).await.unwrap_err();
            assert_eq!(status.code(), tonic::Code::Unauthenticated);
        }
    }
}

#[tokio::test]
async fn login_throttle_is_shared_by_listeners_and_admits_correct_password() {
    let cluster = start_authenticated_cluster(1).await;
    let (node, started_at) = (&cluster.nodes[0], Instant::now());
    let guessers = join_all((0..6).map(async |client_index| {
        let mut guess_count = 0;
        while started_at.elapsed() < GUESS_DURATION {
            send_wrong_password(
                node,
                client_index % 3,
                &format!("guess-{client_index}-{guess_count}"),
            )
            .await;
            guess_count += 1;
        }
        guess_count
    }));
    let correct_logins = async {
        while started_at.elapsed() < GUESS_DURATION {
            log_in(node, PASSWORD).await;
        }
    };
    let guess_count: u128 = tokio::join!(guessers, correct_logins).0.into_iter().sum();
    // The limit is a burst of 11, then one per 100 ms. A slow machine only lowers the count.
    let allowed_count = 11 + started_at.elapsed().as_millis() / 100;
    assert!(guess_count <= allowed_count, "{guess_count} guesses, {allowed_count} allowed");
}
