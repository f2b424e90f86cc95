//! The outcome of a call, for both the stream workload and the queue workload.

pub type Outcome<T> = Result<T, Failure>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// An error that guarantees that nothing was applied.
    Rejected(Box<str>),
    /// An error that reports an unknown outcome, or a closed connection.
    Unknown(Box<str>),
}
