//! Tests scenario file parsing: line endings, byte order marks and validation errors.

use std::process::Command;

const KILL_SCENARIO: &str =
    "about = \"Zoë's\"\nnodes = 5\n\n[[step]]\nfault = \"kill\"\ntarget = 2\n";

fn run_failover_command(args: &[&str]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_braid-lab"));
    let output = command.arg("failover").args(args).output().expect("braid-lab should start");
    let decode_utf8 = |bytes| String::from_utf8(bytes).expect("output should be UTF-8");
    if output.status.success() {
        Ok(decode_utf8(output.stdout))
    } else {
        Err(decode_utf8(output.stderr))
    }
}

fn check_scenario(contents: impl AsRef<[u8]>) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().expect("temporary file should be created");
    std::fs::write(&file, contents).expect("scenario file should be writable");
    run_failover_command(&["--check", &file.path().to_string_lossy()])
}

#[test]
fn every_scenario_file_is_built_in_and_valid() {
    let list_output = run_failover_command(&["--list"]).unwrap();
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/scenarios")).unwrap();
    let get_file_stem =
        |file: std::fs::DirEntry| file.path().file_stem().unwrap().display().to_string();
    let mut files: Vec<_> = files.flatten().map(get_file_stem).collect();
    let mut listed_names: Vec<_> =
        list_output.lines().filter_map(|line| line.split(' ').next()).collect();
    files.sort();
    listed_names.sort();
    assert_eq!(listed_names, files);
}

#[test]
fn scenario_parser_ignores_line_endings_and_byte_order_mark() {
    let expected_output = check_scenario(KILL_SCENARIO).unwrap();
    assert!(
        expected_output.contains("Zoë's") && expected_output.contains("nodes: 5"),
        "{expected_output}"
    );
    let crlf_contents = KILL_SCENARIO.replace('\n', "\r\n");
    for variant in [&crlf_contents, &format!("\u{feff}{crlf_contents}"), KILL_SCENARIO.trim_end()] {
        assert_eq!(check_scenario(variant).unwrap(), expected_output, "{variant:?}");
    }
}

#[test]
fn invalid_scenario_error_includes_location_and_cause() {
    let replace_text = |from, to| KILL_SCENARIO.replace(from, to).into_bytes();
    let utf16 = KILL_SCENARIO.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let cases = [
        (Vec::new(), "the scenario has no [[step]]"),
        (utf16, "the file is not UTF-8"),
        (vec![b'#'; 70_000], "the file exceeds 64 KiB"),
        (replace_text("nodes", "node"), "line 2: unknown field `node`, expected one of `about`"),
        (
            replace_text("kill", "kil"),
            "line 5: unknown variant `kil`, expected one of `none`, `kill`",
        ),
        (
            replace_text("= 2", "= \"boss\""),
            "line 6: unknown variant `boss`, expected one of `home-",
        ),
        (replace_text("= 2", "= 6"), "target must be from 1 to 5, but is 6"),
        (replace_text("= 5", "= 0"), "nodes must be from 1 to 9, but is 0"),
        (replace_text("target = 2", "seconds = nan"), "seconds must be from 0 to 3600, but is NaN"),
        (replace_text("target = 2", "overlap = true"), "the last step cannot set overlap = true"),
        (replace_text("kill", "delay"), "delay-ms must be set if and only if the fault is delay"),
        (replace_text("kill", "fill-disk"), "fill-disk requires max-disk-mib"),
        (
            replace_text("kill\"\ntarget = 2", "wipe-disk\"\ntarget = \"all\""),
            "cannot target a majority",
        ),
    ];
    for (contents, expected_error) in cases {
        let error = check_scenario(contents).unwrap_err();
        assert!(error.contains(expected_error), "{expected_error:?} is missing from {error:?}");
    }
    assert!(
        run_failover_command(&["kil"])
            .unwrap_err()
            .contains("neither a file nor a built-in scenario")
    );
}
