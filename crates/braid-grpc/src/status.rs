//! Converts errors to gRPC statuses.
//!
//! Invariant: a call fails with `UNKNOWN` if and only if it may have changed something.

use axum::http::StatusCode;
use axum::response::Response;
use braid_api::{NOT_APPLIED, OUTCOME, UNKNOWN};
use braid_http::Error;
use braid_protocol::CommandError;
use braid_router::operations::OperationError;
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

/// A message may quote a long name, and is sent in a header, which some libraries limit to 8 KiB.
const MAX_MESSAGE_BYTES: usize = 1024;

pub type Result<T, E = CallError> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct CallError {
    code: Code,
    message: String,
}

impl CallError {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn invalid_argument(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }
}

impl From<CallError> for Status {
    fn from(CallError { code, mut message }: CallError) -> Self {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let mut status = Self::new(code, message);
        let outcome = if code == Code::Unknown { UNKNOWN } else { NOT_APPLIED };
        status.metadata_mut().insert(OUTCOME, MetadataValue::from_static(outcome));
        status
    }
}

/// For errors in receiving or decoding a request.
impl From<Status> for CallError {
    fn from(status: Status) -> Self {
        Self::new(status.code(), status.message())
    }
}

impl From<Error> for CallError {
    fn from(Error { status, message }: Error) -> Self {
        let code = match status {
            StatusCode::BAD_REQUEST => Code::InvalidArgument,
            StatusCode::UNAUTHORIZED => Code::Unauthenticated,
            StatusCode::FORBIDDEN => Code::PermissionDenied,
            StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED => Code::Unimplemented,
            StatusCode::CONFLICT => Code::FailedPrecondition,
            StatusCode::PAYLOAD_TOO_LARGE => Code::OutOfRange,
            StatusCode::TOO_MANY_REQUESTS | StatusCode::INSUFFICIENT_STORAGE => {
                Code::ResourceExhausted
            }
            StatusCode::SERVICE_UNAVAILABLE => Code::Unavailable,
            _ if status.is_client_error() => Code::InvalidArgument,
            _ => Code::Unknown,
        };
        Self::new(code, message)
    }
}

impl From<braid_router::Error> for CallError {
    fn from(error: braid_router::Error) -> Self {
        let braid_router::Error::Rejected(command_error) = &error else {
            return Error::from(error).into();
        };
        let code = match command_error.code {
            _ if *command_error == CommandError::no_such_key() => {
                return Self::new(Code::NotFound, "no such stream");
            }
            braid_protocol::ErrorCode::NoGroup => Code::NotFound,
            braid_protocol::ErrorCode::BusyGroup => Code::AlreadyExists,
            braid_protocol::ErrorCode::Forgotten => Code::Aborted,
            _ => return Error::from(error).into(),
        };
        Self::new(code, command_error.to_string())
    }
}

impl From<OperationError> for CallError {
    fn from(error: OperationError) -> Self {
        match error {
            OperationError::Request(request_error) => request_error.into(),
            OperationError::PartitionOutOfRange { .. } => {
                Self::new(Code::OutOfRange, error.to_string())
            }
            _ => Error::from(error).into(),
        }
    }
}

/// If a call was rejected before it reached its handler, converts `response` to a gRPC status.
pub async fn convert_rejection_to_status(response: Response) -> Response {
    let error = if response.status() != StatusCode::OK {
        Error::from_response(response).await.into()
    } else if let Some(status) = Status::from_header_map(response.headers()) {
        CallError::from(status)
    } else {
        return response;
    };
    Status::from(error).into_http()
}
