//! Read-only tokens for specific streams. They are HS256 JWTs, so any backend can issue them.

use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use braid_router::UserId;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, crypto, dangerous};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::json;

use super::hs256;
use crate::error::Error;

pub const TOKENS_DISABLED_MESSAGE: &str = "tokens are disabled: --token-secret-file is not set";
/// Anyone who holds a token can brute-force the secret offline.
const MIN_SECRET_BYTES: usize = 32;
/// A token must fit in a URL.
const MAX_TOKEN_BYTES: usize = 4096;
const ALGORITHM: Algorithm = Algorithm::HS256;

#[derive(Clone)]
pub struct TokenKey {
    encoding_key: EncodingKey,
    decoding_key: DecodingKey,
}

#[derive(Debug, thiserror::Error)]
#[error("secret needs at least {MIN_SECRET_BYTES} random characters; run `braid secret FILE`")]
pub struct SecretTooShortError;

#[derive(Deserialize)]
pub struct Claims {
    pub streams: Vec<String>,
    /// The catalog user that issued the token. It is a private claim, because backends that sign
    /// their own tokens may use `sub` and `iss` for other purposes.
    #[serde(default, rename = "braid_issuer", deserialize_with = "parse_user_id")]
    pub issuer: Option<UserId>,
    /// `exp` and `nbf` are Unix times in seconds, which JWT allows to be fractional.
    exp: f64,
    #[serde(default)]
    nbf: f64,
}

impl Claims {
    pub fn remaining_ttl(&self) -> Duration {
        Duration::from_secs_f64(
            (self.exp - get_unix_time().as_secs_f64()).clamp(0.0, u32::MAX.into()),
        )
    }
}

fn parse_user_id<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<UserId>, D::Error> {
    let bits =
        u128::from_str_radix(&String::deserialize(deserializer)?, 16).map_err(D::Error::custom)?;
    Ok(Some(UserId(bits)))
}

fn get_unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl TokenKey {
    pub fn new(secret: &str) -> Result<Self, SecretTooShortError> {
        if secret.len() < MIN_SECRET_BYTES {
            return Err(SecretTooShortError);
        }
        hs256::install_provider();
        // The library rejects only an empty secret.
        let encoding_key = EncodingKey::from_secret(secret.as_bytes());
        let decoding_key = DecodingKey::from_secret(secret.as_bytes());
        match (encoding_key, decoding_key) {
            (Ok(encoding_key), Ok(decoding_key)) => Ok(Self { encoding_key, decoding_key }),
            _ => Err(SecretTooShortError),
        }
    }

    /// Returns a token for `streams`, and its expiry as a Unix time in seconds.
    pub(crate) fn issue_token(
        &self,
        streams: &[String],
        ttl_seconds: u64,
        issuer: Option<UserId>,
    ) -> Result<(String, u64), Error> {
        let expires = get_unix_time().as_secs() + ttl_seconds;
        let mut claims = json!({ "streams": streams, "exp": expires });
        if let Some(UserId(bits)) = issuer {
            claims["braid_issuer"] = format!("{bits:032x}").into();
        }
        let token = jsonwebtoken::encode(&Header::new(ALGORITHM), &claims, &self.encoding_key)
            .map_err(|error| {
                Error::new(StatusCode::INTERNAL_SERVER_ERROR, format!("cannot sign token: {error}"))
            })?;
        if token.len() > MAX_TOKEN_BYTES {
            return Err(Error::bad_request(
                "token exceeds 4 KiB; use fewer or shorter stream names",
            ));
        }
        Ok((token, expires))
    }

    /// Whether `token` has a valid signature, regardless of its header and claims.
    pub(crate) fn has_signed(&self, token: &[u8]) -> bool {
        let token = str::from_utf8(token).ok().filter(|it| it.len() <= MAX_TOKEN_BYTES);
        token.and_then(|it| it.rsplit_once('.')).is_some_and(|(message, signature)| {
            crypto::verify(signature, message.as_bytes(), &self.decoding_key, ALGORITHM)
                .unwrap_or(false)
        })
    }

    /// Does not use `jsonwebtoken::decode`, which rounds `exp` and `nbf` to seconds, accepts a
    /// token throughout the second in which it expires, and fails if `sub` is a JSON object.
    pub(crate) fn verify_token(&self, token: &[u8]) -> Result<Claims, Error> {
        if !self.has_signed(token) {
            return Err(Error::unauthorized(
                "token must be a JWT of at most 4 KiB, signed with this node's secret",
            ));
        }
        // "Insecure" means that it skips the signature, which was verified above.
        let claims = match dangerous::insecure_decode::<Claims>(token) {
            Ok(decoded) if decoded.header.alg == ALGORITHM => decoded.claims,
            _ => {
                return Err(Error::unauthorized(
                    "token must use algorithm HS256 and have the claims exp and streams",
                ));
            }
        };
        if claims.remaining_ttl().is_zero() || get_unix_time().as_secs_f64() < claims.nbf {
            return Err(Error::unauthorized("the token has expired, or is not yet valid"));
        }
        Ok(claims)
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::prelude::BASE64_URL_SAFE_NO_PAD;
    use serde_json::Value;

    use super::*;

    const SECRET: &str = "0123456789abcdef0123456789abcdef";
    /// Signed with [`SECRET`], with the header that release 0.1.0 writes. Expires in the year 2100.
    const RELEASED_TOKEN: &str = "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9.\
        eyJzdHJlYW1zIjpbInMiXSwiZXhwIjo0MTAyNDQ0ODAwfQ.k0s90CB7OCOvCrB2Chaa8Y8ZAHrwvw_-e3JLB0cx8NU";

    /// Signs `claims` with HS256 and verifies them. The header names `algorithm`.
    fn sign_and_verify(algorithm: &str, claims: Value) -> Result<(), String> {
        let key = TokenKey::new(SECRET).unwrap();
        let parts = [json!({ "alg": algorithm }), claims];
        let message = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let signature = crypto::sign(message.as_bytes(), &key.encoding_key, ALGORITHM).unwrap();
        let token = format!("{message}.{signature}");
        key.verify_token(token.as_bytes()).map(drop).map_err(|error| error.message)
    }

    #[test]
    fn released_and_issued_tokens_verify_only_with_their_secret() {
        let (key, other_key) =
            (TokenKey::new(SECRET).unwrap(), TokenKey::new(&SECRET.to_uppercase()).unwrap());
        let (issued_token, _) = key.issue_token(&["s".into()], 60, Some(UserId(7))).unwrap();
        for (token, expected_issuer) in [(RELEASED_TOKEN, None), (issued_token.as_str(), Some(7))] {
            let claims = key.verify_token(token.as_bytes()).unwrap();
            assert_eq!(claims.streams, ["s"]);
            assert_eq!(claims.issuer.map(|UserId(bits)| bits), expected_issuer);
            assert!(other_key.verify_token(token.as_bytes()).is_err());
        }
    }

    #[test]
    fn other_registered_claims_are_ignored() {
        let exp = get_unix_time().as_secs_f64() + 600.5;
        let claims =
            json!({ "streams": ["s"], "exp": exp, "aud": "app", "iss": 1, "sub": { "id": 1 } });
        assert_eq!(sign_and_verify("HS256", claims), Ok(()));
    }

    #[test]
    fn invalid_algorithm_claims_or_times_are_rejected_without_leeway() {
        let now = get_unix_time().as_secs();
        let exp = now + 600;
        for (algorithm, claims, expected_error) in [
            ("none", json!({ "streams": ["s"], "exp": exp }), "algorithm HS256"),
            ("HS512", json!({ "streams": ["s"], "exp": exp }), "algorithm HS256"),
            ("HS256", json!({ "streams": ["s"] }), "exp and streams"),
            ("HS256", json!({ "exp": exp }), "exp and streams"),
            ("HS256", json!({ "streams": ["s"], "exp": now }), "expired"),
            ("HS256", json!({ "streams": ["s"], "exp": exp, "nbf": now + 50 }), "not yet valid"),
        ] {
            let error = sign_and_verify(algorithm, claims).unwrap_err();
            assert!(error.contains(expected_error), "{algorithm}: {error}");
        }
    }
}
