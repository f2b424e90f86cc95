//! Parsers for the consumer group commands.

mod policy;
mod xack;
mod xclaim;
mod xgroup;
mod xinfo;
mod xpending;
mod xreadgroup;

pub use self::policy::*;
pub use self::xack::*;
pub use self::xclaim::*;
pub use self::xgroup::*;
pub use self::xinfo::*;
pub use self::xpending::*;
pub use self::xreadgroup::*;
