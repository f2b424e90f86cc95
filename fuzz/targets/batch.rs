//! The libFuzzer target for [`braid_fuzz::batch`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    braid_fuzz::batch::check_batch_decoding(input);
});
