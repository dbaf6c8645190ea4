//! The harness of the tests that boot a VM. They run what `make` has built under `target/`.
//!
//! A boot is slow, so do many checks in one:
//!
//! ```no_run
//! let sandbox = nsgx_tests::Sandbox::new();
//! let mut vm = sandbox.run(&["--cpus", "2"]).shell();
//! assert_eq!(vm.sh("nproc").success(), "2\n");
//! let counters = vm.finish().stats;
//! ```

mod process;
mod sandbox;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

pub use nix::sys::signal::Signal;
pub use process::{Output, Running};
pub use sandbox::{Run, Sandbox, Shell};

/// The checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("tests/ is in the checkout")
}

/// A file or folder under `target/`, which must have been built.
#[track_caller]
pub fn built(path: &str) -> PathBuf {
    let path = root().join("target").join(path);
    assert!(path.exists(), "{} is missing; run the tests with `make test`", path.display());
    path
}

/// The `nsgx` command.
pub fn nsgx() -> Command {
    let command = std::env::var_os("NSGX").map_or_else(|| built("release/nsgx"), PathBuf::from);
    Command::new(command)
}

/// Whether this is `make test PLATFORM=snp`.
pub fn on_hardware() -> bool {
    std::env::var_os("NSGX_TEST_PLATFORM").is_some_and(|platform| platform == "snp")
}

/// Runs a command on the host to its end, with a time limit.
#[track_caller]
pub fn output(command: &mut Command) -> Output {
    Running::start(command).wait()
}

/// A path as an argument.
pub fn text(path: impl AsRef<Path>) -> String {
    path.as_ref().to_str().expect("the tests' paths are UTF-8").into()
}

/// Writes an executable file.
#[track_caller]
pub fn write_script(path: impl AsRef<Path>, script: &str) {
    // By another process: were it open here during any thread's fork, running it could be ETXTBSY.
    let write = r#"printf %s "$1" >"$0" && chmod +x "$0""#;
    output(Command::new("sh").args(["-c", write]).arg(path.as_ref()).arg(script)).success();
}

/// Bytes of every value, more than any buffer on the way holds.
pub fn bulk_data() -> Vec<u8> {
    (0..2_000_000_u32).map(|n| n.wrapping_mul(2_654_435_761).to_be_bytes()[0]).collect()
}

/// A port of the host's loopback that is free now, and that this process has not handed out yet.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    // Below the range from which Linux gives ports to outgoing connections.
    let next = || 20_000 + (std::process::id() * 97 + TAKEN.fetch_add(1, Relaxed)) % 10_000;
    // Trying to bind it would hold it for as long as another thread's fork takes to exec.
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"];
    let sockets = tables.map(|table| std::fs::read_to_string(table).unwrap_or_default()).concat();
    std::iter::repeat_with(next)
        .take(10_000)
        .filter_map(|port| port.try_into().ok())
        .find(|port: &u16| !sockets.contains(&format!(":{port:04X} ")))
        .expect("loopback has a free port")
}

/// Reports one check, in a test that goes on, as skipped. `make test` counts and lists these.
pub fn skip(what: &str, why: &str) {
    announce(&format!("SKIPPED: {what}: {why}"));
}

/// Reports the calling test, which should then return, as skipped instead of passed.
pub fn skip_test(why: &str) {
    announce(&format!("SKIPPED TEST: {}: {why}", std::thread::current().name().unwrap_or("?")));
}

/// `eprintln!` would be captured.
fn announce(line: &str) {
    std::io::stderr().write_all(format!("\n{line}\n").as_bytes()).expect("stderr is open");
}
