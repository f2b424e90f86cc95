//! Replaces the operating system's randomness with a fixed sequence.
//!
//! tokio wakes the waiters of a `watch` channel in random order, openraft draws its timeouts from
//! `rand::rng()`, and hash maps have random keys. None can be seeded on stable Rust, but on Linux
//! all seed from the C library's `getrandom`, which a program can override. tokio also mixes in
//! the number of runtimes created by the process, so each seed runs in its own process.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

static CALL_COUNT: AtomicU64 = AtomicU64::new(0);

/// # Safety
/// As for the C function: `buffer` must be valid for writing `length` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, _flags: u32) -> isize {
    let mut rng = StdRng::seed_from_u64(CALL_COUNT.fetch_add(1, Ordering::Relaxed));
    for offset in 0..length {
        // SAFETY: `offset` is less than `length`, so it is inside `buffer`.
        unsafe { buffer.add(offset).write(rng.random()) };
    }
    length as isize
}
