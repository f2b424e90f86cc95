//! Parsers for the stream commands, except those of consumer groups.

mod idempotency;
pub(super) mod ids;
mod settings;
mod xadd;
mod xdel;
mod xinfo;
mod xrange;
mod xread;
mod xsetid;
mod xtrim;

pub use self::idempotency::*;
pub use self::settings::*;
pub use self::xadd::*;
pub use self::xdel::*;
pub use self::xinfo::*;
pub use self::xrange::*;
pub use self::xread::*;
pub use self::xsetid::*;
pub use self::xtrim::*;
