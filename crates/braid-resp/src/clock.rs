//! Reads this node's wall clock.

use std::time::{Duration, SystemTime};

pub fn get_unix_time() -> Duration {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

pub fn get_unix_ms() -> i64 {
    get_unix_time().as_millis() as i64
}
