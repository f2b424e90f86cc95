//! The user name, password and CA certificates of a command-line tool.

use std::path::PathBuf;

use anyhow::Result;
use braid_tls::CaBundle;
use clap::Args;

use crate::text_file;

#[derive(Args)]
pub struct Credentials {
    /// The user to log in as [default: the default user]
    #[arg(long, global = true, env = "BRAID_USER", value_name = "NAME")]
    pub user: Option<String>,

    /// A file that contains the user's password
    #[arg(long, global = true, env = "BRAID_PASSWORD_FILE", value_name = "FILE")]
    password_file: Option<PathBuf>,

    /// Use TLS, and trust the CA certificates in this PEM file
    #[arg(long, global = true, env = "BRAID_TLS_CA_FILE", value_name = "FILE")]
    pub tls_ca_file: Option<PathBuf>,
}

impl Credentials {
    pub fn read_password(&self) -> Result<Option<String>> {
        text_file::read_optional_secret("--password-file", self.password_file.as_deref())
    }

    /// Reads the PEM contents of `--tls-ca-file`, if it is set.
    pub fn read_ca_pem(&self) -> Result<Option<Vec<u8>>> {
        let authority = self.tls_ca_file.as_deref().map(CaBundle::read).transpose()?;
        Ok(authority.map(|it| it.as_pem().into()))
    }
}
