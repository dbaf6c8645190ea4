//! Cargo does not rebuild what these tests run, so `scripts/fresh.sh` is asked whether it is stale.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::Mutex;

/// Panics, with the command to run, if the product is stale, or anything that the demo uses.
/// Whatever else a test runs, it names with `built`.
#[track_caller]
pub fn require_fresh() {
    require(&["release/nsgx", "lib/nsgx", "guest-driver", "examples", "tests/guest"]);
}

/// The paths are under `target/`. A process asks about each once.
#[track_caller]
pub(crate) fn require(paths: &[&str]) {
    static FRESH: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let fresh = || FRESH.lock().expect("nothing panics while it is locked");
    let is_known =
        |path: &&str| fresh().iter().any(|folder| std::path::Path::new(path).starts_with(folder));
    if paths.iter().all(is_known) {
        return;
    }
    let answer = crate::output(Command::new(crate::root().join("scripts/fresh.sh")).args(paths));
    assert!(answer.status == 0, "{}", answer.stderr.trim_end());
    fresh().extend(paths.iter().map(ToString::to_string));
}
