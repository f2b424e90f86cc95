//! The flags that enable TLS, for `braid serve` and `braid local`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use braid_tls::TlsFiles;
use clap::Args;

#[derive(Args)]
pub struct TlsFlags {
    /// This node's certificate chain, in PEM. If set, every port accepts only TLS
    #[arg(long, env = "BRAID_TLS_CERT_FILE", value_name = "FILE")]
    tls_cert_file: Option<PathBuf>,

    /// The certificate's private key, in PEM
    #[arg(long, env = "BRAID_TLS_KEY_FILE", value_name = "FILE")]
    tls_key_file: Option<PathBuf>,

    /// The CA certificates that sign the nodes' certificates, in PEM
    #[arg(long, env = "BRAID_TLS_CA_FILE", value_name = "FILE")]
    tls_ca_file: Option<PathBuf>,
}

impl TlsFlags {
    /// Requires all three flags or none. Clap cannot check this: some may come from `--config`.
    pub fn get_files(&self, has_peers: bool) -> Result<Option<TlsFiles>> {
        match [&self.tls_cert_file, &self.tls_key_file, &self.tls_ca_file].map(Clone::clone) {
            [None, None, None] => Ok(None),
            [Some(certificate), Some(key), Some(authority)] => {
                Ok(Some(TlsFiles { certificate, key, authority, has_peers }))
            }
            _ => bail!("TLS needs all of --tls-cert-file, --tls-key-file and --tls-ca-file"),
        }
    }
}
