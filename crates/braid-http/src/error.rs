//! The HTTP error for a rejected or failed request. Its body is `{"error": "..."}`.

use axum::Json;
use axum::extract::rejection::{BytesRejection, JsonRejection, PathRejection, QueryRejection};
use axum::http::StatusCode;
use axum::http::header::WWW_AUTHENTICATE;
use axum::response::{IntoResponse, Response};
use braid_router::LoginError;
use braid_router::operations::OperationError;
use serde_json::{Value, json};

const MAX_ERROR_BODY_BYTES: usize = 16 << 10;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub status: StatusCode,
    pub message: String,
}

impl Error {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    /// Parses an error `response`. If its body has no message, the message is the status code.
    pub async fn from_response(response: Response) -> Self {
        let status = response.status();
        let body = axum::body::to_bytes(response.into_body(), MAX_ERROR_BODY_BYTES).await;
        let body: Value = serde_json::from_slice(&body.unwrap_or_default()).unwrap_or_default();
        Self::new(status, body["error"].as_str().unwrap_or(status.as_str()))
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub fn unauthorized(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    /// Use only if nothing was applied, because clients and proxies retry on status 503.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let challenge =
            (self.status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        (self.status, challenge, Json(json!({ "error": self.message }))).into_response()
    }
}

impl From<braid_router::Error> for Error {
    fn from(error: braid_router::Error) -> Self {
        use braid_router::Error::{Busy, Denied, DiskFull, Locked, Rejected, Unavailable, Unknown};
        let status = match error {
            Unavailable(_) | Locked | Busy => StatusCode::SERVICE_UNAVAILABLE,
            Denied(_) => StatusCode::FORBIDDEN,
            Unknown(_) => StatusCode::INTERNAL_SERVER_ERROR,
            DiskFull(_) => StatusCode::INSUFFICIENT_STORAGE,
            Rejected(ref command_error)
                if command_error.code == braid_protocol::ErrorCode::Full =>
            {
                StatusCode::INSUFFICIENT_STORAGE
            }
            _ => StatusCode::CONFLICT,
        };
        Self::new(status, error.to_string())
    }
}

impl From<OperationError> for Error {
    fn from(error: OperationError) -> Self {
        let status = match error {
            OperationError::Request(request_error) => return request_error.into(),
            OperationError::InvalidArgument(_) | OperationError::PartitionOutOfRange { .. } => {
                StatusCode::BAD_REQUEST
            }
            OperationError::UnexpectedReply
            | OperationError::PartialAppend
            | OperationError::ReadBackFailed => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error.to_string())
    }
}

impl From<LoginError> for Error {
    fn from(error: LoginError) -> Self {
        match error {
            LoginError::InvalidCredentials | LoginError::TokenRevoked => {
                Self::unauthorized(error.to_string())
            }
            _ => Self::unavailable(error.to_string()),
        }
    }
}

macro_rules! from_rejections {
    ($($rejection:ty),*) => {$(
        impl From<$rejection> for Error {
            fn from(rejection: $rejection) -> Self {
                Self::new(rejection.status(), rejection.body_text())
            }
        }
    )*};
}

from_rejections!(BytesRejection, JsonRejection, PathRejection, QueryRejection);
