//! Properties that must hold for any input. Each `check_*` function panics on a violation. It
//! returns the number of decoded items, so that a test can show that inputs pass the checksums.

pub mod batch;
pub mod log;
pub mod resp;

#[cfg(test)]
mod tests {
    /// One entry of two strings, without a checksum.
    const BATCH: &[u8] = b"\x02\x01k\x01v\x05\0\0\0\x01\0\0\0";

    #[test]
    fn each_fuzz_target_decodes_valid_input() {
        assert_eq!(crate::resp::check_resp_parsing(b"\x05*1\r\n$4\r\nPING\r\nECHO 'a b'\r\n*1"), 2);
        assert_eq!(crate::batch::check_batch_decoding(BATCH), 1);
        let record = [&[1, 0, 7, 1][..], b"\x04head", &[BATCH.len() as u8], BATCH].concat();
        assert_eq!(crate::log::check_log_recovery(&[&[0, 0, 0, 1], &record[..]].concat()), 1);
    }

    #[test]
    fn malformed_input_with_valid_checksum_is_rejected() {
        let (zero_length_frame, max_index_record) =
            ([0, 0, 0xf0, 0], [0, 0, 0, 1, 1, 0, 0xff, 0, 0]);
        assert_eq!(crate::log::check_log_recovery(&zero_length_frame), 0);
        assert_eq!(crate::log::check_log_recovery(&max_index_record), 0);
        for body in
            [&b"\x01\x01k\x63\0\0\0\x01\0\0\0"[..], b"\x7f\x01\0\0\0\x01\0\0\0", b"x\0\0\0\0"]
        {
            assert_eq!(crate::batch::check_batch_decoding(body), 0);
        }
    }
}
