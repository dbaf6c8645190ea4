//! `docs/tutorial.md` works as it is written.
//!
//! Its `sh` blocks are one script, and its `rust` block is `src/main.rs`. The lines of its `text`
//! blocks must be printed in that order; `…` stands for any text.

use std::fs;
use std::process::Command;

use nsgx_tests::{built, output, require_fresh, root};

/// Whether a line has the pieces of the pattern, in order. Columns may be of any width.
fn shows(line: &str, pattern: &str) -> bool {
    let squeeze = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let (line, pattern) = (squeeze(line), squeeze(pattern));
    pattern.split('…').try_fold(&line[..], |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
}

#[test]
fn the_tutorial_ends_with_a_verified_enclave() {
    require_fresh();
    let page = fs::read_to_string(root().join("docs/tutorial.md")).unwrap();
    let (mut script, mut promised) = (String::from("exec 2>&1\n"), Vec::new());
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => script += commands,
            ("rust", code) => script += &format!("cat >src/main.rs <<'END'\n{code}END\n"),
            ("text", lines) => promised.extend(lines.lines()),
            (language, _) => panic!("this test can't run a block of {language:?}"),
        }
    }
    assert!(!promised.is_empty());

    let folder = tempfile::tempdir().unwrap();
    let mut bash = Command::new("bash");
    bash.args(["-euo", "pipefail", "-c", &script]).current_dir(&folder).env("CHECKOUT", root());
    // A user's shell has neither of these.
    bash.env_remove("CARGO_TARGET_DIR").env_remove("RUSTUP_TOOLCHAIN");
    // The examples' build has downloaded and compiled all that the enclave depends on.
    bash.env("CARGO_NET_OFFLINE", "true").env("CARGO_BUILD_BUILD_DIR", built("examples-build"));
    let result = output(&mut bash);
    let mut printed = result.success().lines();
    for pattern in promised {
        assert!(printed.any(|line| shows(line, pattern)), "nothing like {pattern:?} in {result}");
    }
}
