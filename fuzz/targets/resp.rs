//! The libFuzzer target for [`braid_fuzz::resp`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    braid_fuzz::resp::check_resp_parsing(input);
});
