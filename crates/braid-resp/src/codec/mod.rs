//! RESP parsing and encoding. This module has no command handlers and does no I/O.

mod args;
mod inline;
mod parser;
pub mod reply;
pub mod score;
#[cfg(test)]
mod tests;
mod writer;

pub use args::{Args, KeywordExt, OwnedArgs, parse_integer};
pub use parser::{Limits, Parser, ProtocolError};
pub use writer::{Protocol, Writer};
