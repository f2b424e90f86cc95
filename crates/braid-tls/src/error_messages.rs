//! Translates rustls errors into actionable messages.

use std::io;

use rustls::{CertificateError, Error};

/// Describes a certificate error as a predicate, such as "has expired". Callers add the subject.
pub(crate) fn describe_certificate_error(error: &Error) -> String {
    use CertificateError::*;
    let Error::InvalidCertificate(certificate_error) = error else {
        return format!("is invalid: {error}");
    };
    match certificate_error {
        Expired | ExpiredContext { .. } => "has expired".into(),
        NotValidYet | NotValidYetContext { .. } => "is not valid yet; check the clock".into(),
        UnknownIssuer | BadSignature => "is not signed by an authority in --tls-ca-file".into(),
        InvalidPurpose | InvalidPurposeContext { .. } => {
            "needs the extended key usages serverAuth and, in a cluster, clientAuth".into()
        }
        NotValidForNameContext { .. } => format!("is for another name: {certificate_error}"),
        // rustls has no dedicated variant for this webpki error.
        Other(cause) if cause.to_string().contains("CaUsedAsEndEntity") => {
            "is a CA certificate; use it to sign a certificate for the node".into()
        }
        _ => format!("is invalid: {certificate_error}"),
    }
}

pub(crate) fn translate_handshake_error(error: io::Error) -> io::Error {
    let message = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(cause @ Error::InvalidCertificate(_)) => {
            format!("the peer certificate {}", describe_certificate_error(cause))
        }
        Some(Error::InvalidMessage(_)) => "the peer does not use TLS".to_owned(),
        Some(Error::NoCertificatesPresented) => "the peer sent no certificate".to_owned(),
        _ => format!("the TLS handshake failed: {error}"),
    };
    io::Error::new(error.kind(), message)
}
