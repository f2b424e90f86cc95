//! Password comparison and hashing.

use argon2::{Algorithm, Argon2, Params, Version};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// 19 MiB, 2 iterations, parallelism 1. Stored hashes depend on these, so they must never change.
const ARGON2_PARAMS: Params = match Params::new(19 << 10, 2, 1, None) {
    Ok(params) => params,
    Err(_) => panic!("invalid Argon2 parameters"),
};

/// The SHA-256 digest of a password. Redis ACL rules can supply a password in this form, so the
/// digest is the input to Argon2.
#[derive(Clone, Copy)]
pub struct Password(pub [u8; 32]);

impl Password {
    pub fn new(plaintext: &[u8]) -> Self {
        Self(Sha256::digest(plaintext).into())
    }

    /// Compares in constant time, so the duration discloses neither password.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }

    /// Computes the Argon2id hash, which takes tens of milliseconds.
    pub(crate) fn hash(&self, salt: &[u8; 16]) -> [u8; 32] {
        let mut hash = [0; 32];
        Argon2::new(Algorithm::Argon2id, Version::V0x13, ARGON2_PARAMS)
            .hash_password_into(&self.0, salt, &mut hash)
            .expect("password, salt and output lengths are valid for Argon2");
        hash
    }
}
