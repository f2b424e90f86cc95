//! Authenticates requests, by user and password or by token, and checks their origin.

mod context;
mod cors;
mod hs256;
mod token;

use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use braid_router::{Caller, DEFAULT_USER, LoginError, LoginSource, Router};
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::context::{AuthContext, TerminationReason};
pub use self::cors::{CorsPolicy, Origin, apply_cors_policy};
pub use self::token::{Claims, TOKENS_DISABLED_MESSAGE, TokenKey};
use crate::error::Error;
use crate::phase::Phase;

pub struct Authenticator {
    pub phase: watch::Receiver<Phase>,
    /// The default user's password. If `None`, requests need no credentials.
    pub password: Option<String>,
    pub token_key: Option<TokenKey>,
}

impl Authenticator {
    /// `header` is the value of `Authorization`, and `token` is the query parameter of that name.
    pub async fn authenticate(
        &self,
        source: &LoginSource,
        header: &[u8],
        token: Option<&str>,
    ) -> Result<AuthContext, Error> {
        let (bearer, key) = (extract_credentials(header, b"Bearer "), self.token_key.as_ref());
        // A validly signed token must not count as a failed password attempt.
        let is_password = |credential: &&[u8]| !key.is_some_and(|key| key.has_signed(credential));
        let has_token_format =
            |credential: &&[u8]| key.is_some() && credential.split(|&it| it == b'.').count() == 3;
        if let Some(password) = bearer.filter(|_| self.password.is_some()).filter(is_password) {
            match self.authenticate_password(source, DEFAULT_USER.as_bytes(), password).await {
                Err(error) if error.status == StatusCode::UNAUTHORIZED => {}
                result => return result,
            }
        }
        if let Some(token) = token.map(str::as_bytes).or(bearer.filter(has_token_format)) {
            let key = key.ok_or(Error::unauthorized(TOKENS_DISABLED_MESSAGE))?;
            return self.authenticate_token(key.verify_token(token)?).await;
        }
        if let Some(encoded) = extract_credentials(header, b"Basic ") {
            let pair = BASE64_STANDARD.decode(encoded).unwrap_or_default();
            let colon_index = memchr::memchr(b':', &pair)
                .ok_or(Error::unauthorized("Basic credentials must be USER:PASSWORD in Base64"))?;
            let (user, password) = (&pair[..colon_index], &pair[colon_index + 1..]);
            return self.authenticate_password(source, user, password).await;
        }
        let message = "send the password or a token in the header \"Authorization: Bearer ...\", \
                       or a user and its password as Basic credentials";
        self.password.is_none().then(AuthContext::default).ok_or(Error::unauthorized(message))
    }

    async fn authenticate_token(&self, claims: Claims) -> Result<AuthContext, Error> {
        let expires_at = Instant::now() + claims.remaining_ttl();
        let issuer = match claims.issuer {
            Some(user_id) => self.get_router()?.find_token_issuer(user_id).await?,
            None => Caller::default(),
        };
        Ok(AuthContext::new(Caller::from_token(claims.streams, issuer), Some(expires_at)))
    }

    async fn authenticate_password(
        &self,
        source: &LoginSource,
        user: &[u8],
        password: &[u8],
    ) -> Result<AuthContext, Error> {
        let (router, default_password) = (self.get_router(), self.password.as_deref());
        match Caller::log_in((user, password), source, default_password, router.as_ref().ok()).await
        {
            Ok(caller) => Ok(AuthContext::new(caller, None)),
            Err(LoginError::Busy) if let Err(unavailable_error) = router => Err(unavailable_error),
            Err(error) => Err(error.into()),
        }
    }

    fn get_router(&self) -> Result<Router, Error> {
        self.phase.borrow().get_router(Caller::default())
    }
}

fn extract_credentials<'a>(header: &'a [u8], scheme: &[u8]) -> Option<&'a [u8]> {
    let (prefix, rest) = header.split_at_checked(scheme.len())?;
    prefix.eq_ignore_ascii_case(scheme).then_some(rest.trim_ascii_start())
}
