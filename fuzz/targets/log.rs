//! The libFuzzer target for [`braid_fuzz::log`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    braid_fuzz::log::check_log_recovery(input);
});
