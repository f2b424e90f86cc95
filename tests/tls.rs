//! Tests of TLS on every port. Each test generates its own certificates.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use braid_harness::{Node, Sandbox, wait_until};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::fixture::{self, assert_contains_all, run_braid_command};

/// A CA, and a certificate that it signed for `localhost` and `127.0.0.1`.
pub struct Certificates {
    issuer: CertifiedIssuer<'static, KeyPair>,
    pub ca_path: PathBuf,
    certificate_path: PathBuf,
    key_path: PathBuf,
}

impl Certificates {
    pub fn new(sandbox: &Sandbox) -> Self {
        Self::with_name(sandbox, "ours")
    }

    fn with_name(sandbox: &Sandbox, name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let [ca_path, certificate_path, key_path] =
            ["ca", "cert", "key"].map(|part| sandbox.path().join(format!("{name}-{part}.pem")));
        std::fs::write(&ca_path, issuer.pem()).unwrap();
        let certificates = Self { issuer, ca_path, certificate_path, key_path };
        certificates.issue_certificate(|_| {});
        certificates
    }

    fn issue_certificate(&self, customize: impl FnOnce(&mut CertificateParams)) {
        let names = ["localhost".into(), "127.0.0.1".into()];
        let (mut params, key) =
            (CertificateParams::new(names).unwrap(), KeyPair::generate().unwrap());
        customize(&mut params);
        let certificate = params.signed_by(&key, &self.issuer).unwrap();
        std::fs::write(&self.certificate_path, certificate.pem()).unwrap();
        std::fs::write(&self.key_path, key.serialize_pem()).unwrap();
    }

    /// Returns the TLS flags for `braid serve`.
    pub fn build_flags(&self) -> Vec<String> {
        let files =
            [("cert", &self.certificate_path), ("key", &self.key_path), ("ca", &self.ca_path)];
        files.map(|(part, file)| format!("--tls-{part}-file={}", file.display())).into()
    }

    /// Runs `braid` with the arguments in `command`, trusting this CA.
    fn run_braid(&self, sandbox: &Sandbox, command: &str) -> Result<String, String> {
        run_braid_command(sandbox, &format!("{command} --tls-ca-file {}", self.ca_path.display()))
    }

    pub async fn wait_until_ready(&self, node: &Node, sandbox: &Sandbox) {
        let command = format!("ready --http {}", node.http_address);
        let readiness_wait =
            wait_until("a node to be ready", async || Ok(self.run_braid(sandbox, &command).ok()));
        readiness_wait
            .await
            .unwrap_or_else(|error| panic!("{error}\n{}", sandbox.read_log_tails()));
    }

    async fn connect_tls(
        &self,
        address: SocketAddr,
        client_identity: Option<&Self>,
        protocols: &[&str],
    ) -> TlsStream<TcpStream> {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        #[expect(deprecated, reason = "matches the node's TLS configuration")]
        let config = ClientConfig::builder_with_provider(ring::default_provider().into());
        let config =
            config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let mut config = match client_identity {
            None => config.with_no_client_auth(),
            Some(Self { certificate_path, key_path, .. }) => {
                let chain = vec![CertificateDer::from_pem_file(certificate_path).unwrap()];
                config
                    .with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(key_path).unwrap())
                    .unwrap()
            }
        };
        config.alpn_protocols = protocols.iter().map(|it| it.as_bytes().into()).collect();
        let (name, socket) =
            ("localhost".try_into().unwrap(), TcpStream::connect(address).await.unwrap());
        TlsConnector::from(Arc::new(config)).connect(name, socket).await.unwrap()
    }
}

/// Sends `request`, and then reads until the reply ends with `suffix`.
async fn send_and_read_until(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    request: &str,
    suffix: &str,
) -> String {
    let mut reply = Vec::new();
    let round_trip = async {
        socket.write_all(request.as_bytes()).await.unwrap();
        socket.flush().await.unwrap();
        while !reply.ends_with(suffix.as_bytes()) {
            assert!(socket.read_buf(&mut reply).await.unwrap() > 0, "{}", reply.escape_ascii());
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(60), round_trip).await.unwrap();
    String::from_utf8_lossy(&reply).into()
}

async fn wait_for_log(node: &Node, text: &str) {
    let result = wait_until(text, async || Ok(node.read_log().contains(text).then_some(()))).await;
    result.unwrap_or_else(|error| panic!("{error}\n{}", node.read_log()));
}

#[tokio::test]
async fn cluster_with_edge_and_joined_node_serves_clients_and_tools_over_tls() {
    let mut cluster = fixture::configure_cluster(2, &[]).await;
    let (trusted, sandbox) = (Certificates::new(&cluster.sandbox), cluster.sandbox.clone());
    let (joining_node, mut edge) =
        (cluster.create_joining_node(3).unwrap(), cluster.create_joining_node(4).unwrap());
    edge.args.push("--edge".into());
    cluster.nodes.extend([joining_node, edge]);
    for node in &mut cluster.nodes {
        node.args.extend(trusted.build_flags());
        node.start().unwrap();
    }
    for node in &cluster.nodes {
        trusted.wait_until_ready(node, &sandbox).await;
    }
    let [first_node, _, joined_node, edge] = &cluster.nodes[..] else { unreachable!() };

    let mut browser = trusted.connect_tls(edge.http_address, None, &["h2", "http/1.1"]).await;
    assert_eq!(browser.get_ref().1.alpn_protocol(), Some(&b"http/1.1"[..]));
    let events_request = "GET /v1/streams/s/events HTTP/1.1\r\nhost: localhost\r\n\r\n";
    assert_contains_all(
        &send_and_read_until(&mut browser, events_request, "id: 0-0\n\n").await,
        &["200 OK"],
    );
    let grpc_socket = trusted.connect_tls(edge.http_address, None, &["h2"]).await;
    assert_eq!(grpc_socket.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));

    // Exceed the socket buffers, so that TLS blocks in both directions.
    let mut client = trusted.connect_tls(joined_node.resp_address, None, &[]).await;
    let pipeline = format!("ECHO {}\r\n", "x".repeat(10_000)).repeat(1500) + "XADD s 7-7 f v\r\n";
    assert_eq!(
        send_and_read_until(&mut client, &pipeline, "$3\r\n7-7\r\n").await.len(),
        1500 * 10_010 + 9
    );
    assert_contains_all(&send_and_read_until(&mut browser, "", "}\n\n").await, &["id: 7-7"]);

    // `0.0.0.0` is the address that a tool inherits in a node's container.
    for host in ["localhost", "0.0.0.0"] {
        let streams_result = trusted
            .run_braid(&sandbox, &format!("streams --http {host}:{}", edge.http_address.port()));
        assert_contains_all(&streams_result.unwrap(), &["\ns "]);
    }

    send_and_read_until(&mut client, "ACL SETUSER ann on >secret ~* +@all\r\n", "+OK\r\n").await;
    std::fs::write(sandbox.path().join("ann"), "secret").unwrap();
    let directory = sandbox.path().display();
    let connection_flags = format!(
        "--resp localhost:{} --user ann --password-file {directory}/ann",
        joined_node.resp_address.port()
    );
    for (command, expected_output) in [
        ("cluster status".to_owned(), first_node.peer_address.to_string()),
        (format!("export {directory}/archive"), "Exported 1 key".into()),
        (format!("import {directory}/archive --replace"), "Imported 1 key".into()),
    ] {
        assert_contains_all(
            &trusted.run_braid(&sandbox, &format!("{command} {connection_flags}")).unwrap(),
            &[&expected_output],
        );
    }
}

#[tokio::test]
async fn untrusted_and_plaintext_clients_are_rejected_without_blocking_others() {
    let mut cluster = fixture::configure_cluster(1, &[]).await;
    let sandbox = cluster.sandbox.clone();
    let (trusted, untrusted) =
        (Certificates::new(&sandbox), Certificates::with_name(&sandbox, "theirs"));
    let mut untrusted_node = cluster.create_joining_node(2).unwrap();
    let node = &mut cluster.nodes[0];
    node.args.extend(trusted.build_flags());
    node.start().unwrap();
    trusted.wait_until_ready(node, &sandbox).await;
    let mut idle_sockets = Vec::new();
    for address in [node.resp_address, node.http_address, node.peer_address].repeat(150) {
        idle_sockets.push(TcpStream::connect(address).await.unwrap());
    }

    // The node sends its HTTP/2 SETTINGS frame only after it has accepted the client certificate.
    for (client_identity, is_accepted) in
        [(None, false), (Some(&untrusted), false), (Some(&trusted), true)]
    {
        let first_byte =
            trusted.connect_tls(node.peer_address, client_identity, &[]).await.read_u8().await;
        assert_eq!(first_byte.is_ok(), is_accepted, "{first_byte:?}");
    }
    wait_for_log(node, "rejected a peer at 127.0.0.1: the peer sent no certificate").await;
    untrusted_node.args.extend(untrusted.build_flags());
    untrusted_node.start().unwrap();
    wait_for_log(&untrusted_node, "the peer certificate is not signed by an authority").await;

    let ready_args = format!("ready --http {}", node.http_address);
    assert_contains_all(
        &untrusted.run_braid(&sandbox, &ready_args).unwrap_err(),
        &["not signed by an authority"],
    );
    for plaintext_args in [ready_args, format!("cluster status --resp {}", node.resp_address)] {
        assert_contains_all(
            &run_braid_command(&sandbox, &plaintext_args).unwrap_err(),
            &["this port needs TLS"],
        );
    }
}

#[tokio::test]
async fn invalid_tls_files_fail_startup_and_are_ignored_on_reload() {
    let mut cluster = fixture::configure_cluster(1, &[]).await;
    let sandbox = cluster.sandbox.clone();
    let (trusted, untrusted) =
        (Certificates::new(&sandbox), Certificates::with_name(&sandbox, "theirs"));
    let node = &mut cluster.nodes[0];
    node.args = trusted.build_flags()[..2].into();
    assert_contains_all(&fixture::get_startup_error(node).await, &["TLS needs all of"]);
    node.args = trusted.build_flags();
    let overwrite =
        |destination: &PathBuf, source: &PathBuf| _ = std::fs::copy(source, destination).unwrap();
    let cases: [(&dyn Fn(), _); 7] = [
        (
            &|| trusted.issue_certificate(|it| it.not_after = rcgen::date_time_ymd(2001, 1, 1)),
            ["ours-cert", "has expired"],
        ),
        (
            &|| overwrite(&trusted.key_path, &untrusted.key_path),
            ["ours-key", "does not match the certificate"],
        ),
        (
            &|| overwrite(&trusted.key_path, &trusted.certificate_path),
            ["ours-key", "no private key"],
        ),
        (
            &|| overwrite(&trusted.certificate_path, &untrusted.certificate_path),
            ["ours-cert", "not signed by"],
        ),
        (
            &|| overwrite(&trusted.certificate_path, &trusted.ca_path),
            ["ours-cert", "is a CA certificate"],
        ),
        (
            &|| std::fs::write(&trusted.certificate_path, b"\x30\x82\x01").unwrap(),
            ["ours-cert", "as PEM"],
        ),
        (&|| std::fs::remove_file(&trusted.key_path).unwrap(), ["ours-key", "No such file"]),
    ];
    for (corrupt_files, expected_errors) in cases {
        corrupt_files();
        assert_contains_all(&fixture::get_startup_error(node).await, &expected_errors);
        trusted.issue_certificate(|_| {});
    }

    let read_with_bom_and_crlf = |file: &PathBuf| {
        format!("\u{feff}{}\r\n", std::fs::read_to_string(file).unwrap().replace('\n', " \r\n"))
    };
    for file in [&trusted.certificate_path, &trusted.key_path] {
        std::fs::write(file, read_with_bom_and_crlf(file)).unwrap();
    }
    let previous = Certificates::with_name(&sandbox, "former");
    let bundle = [&previous.ca_path, &trusted.ca_path].map(read_with_bom_and_crlf).concat();
    std::fs::write(&trusted.ca_path, bundle).unwrap();
    node.start().unwrap();
    trusted.wait_until_ready(node, &sandbox).await;
    let mut existing_connection = trusted.connect_tls(node.resp_address, None, &[]).await;
    overwrite(&trusted.certificate_path, &untrusted.certificate_path);
    wait_for_log(node, "keeping the TLS files").await;
    trusted.wait_until_ready(node, &sandbox).await;
    overwrite(&trusted.key_path, &untrusted.key_path);
    overwrite(&trusted.ca_path, &untrusted.ca_path);
    untrusted.wait_until_ready(node, &sandbox).await;
    send_and_read_until(&mut existing_connection, "PING\r\n", "+PONG\r\n").await;
}
