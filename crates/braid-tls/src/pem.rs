//! Reads certificates and keys from PEM files. Errors never include file contents.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// A typical system CA bundle is about a quarter of this size.
const MAX_FILE_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("cannot use {} as the TLS {role}: {reason}", path.display())]
pub struct FileError {
    role: &'static str,
    path: PathBuf,
    reason: String,
}

/// The path of a PEM file, and its contents at the time it was read.
#[derive(PartialEq, Eq)]
pub(crate) struct PemFile {
    role: &'static str,
    path: PathBuf,
    pub text: String,
}

impl PemFile {
    pub fn read(role: &'static str, path: &Path) -> Result<Self, FileError> {
        let (mut pem, mut bytes) = (Self { role, path: path.into(), text: String::new() }, vec![]);
        let read_result = File::open(path)
            .and_then(|it| it.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
        if read_result.map_err(|cause| pem.create_error(cause))? > MAX_FILE_BYTES {
            return Err(pem.create_error("the file is larger than 1 MiB"));
        }
        let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
        let text =
            text.ok_or_else(|| pem.create_error("the file is not UTF-8 text; save it as PEM"))?;
        // Concatenated files may each have a byte-order mark, which would hide the next PEM block.
        let lines = text.split(['\r', '\n', '\u{feff}']).map(str::trim);
        pem.text = lines.flat_map(|line| [line, "\n"]).collect();
        Ok(pem)
    }

    pub fn create_error(&self, reason: impl ToString) -> FileError {
        FileError { role: self.role, path: self.path.clone(), reason: reason.to_string() }
    }

    /// Returns at least one certificate, or an error.
    pub fn parse_certificates(&self) -> Result<Vec<CertificateDer<'static>>, FileError> {
        match CertificateDer::pem_slice_iter(self.text.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(certificates) if certificates.is_empty() => {
                Err(self.create_error("the file contains no PEM certificate"))
            }
            result => result.map_err(|_| self.create_malformed_error()),
        }
    }

    pub fn parse_private_key(&self) -> Result<PrivateKeyDer<'static>, FileError> {
        match PrivateKeyDer::from_pem_slice(self.text.as_bytes()) {
            Err(_) if self.text.contains("ENCRYPTED") => Err(self
                .create_error("the key is encrypted; remove its passphrase with `openssl pkey`")),
            Err(pem::Error::NoItemsFound) => {
                Err(self.create_error("the file contains no private key in PEM format"))
            }
            result => result.map_err(|_| self.create_malformed_error()),
        }
    }

    fn create_malformed_error(&self) -> FileError {
        self.create_error("the PEM data is malformed or truncated")
    }
}
