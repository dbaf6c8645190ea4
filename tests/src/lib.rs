//! The harness of the tests that boot a VM. They run what `make` has built under `target/`, and
//! fail at once if its sources have changed since.
//!
//! A boot is slow, so do many checks in one:
//!
//! ```no_run
//! let sandbox = nsgx_tests::Sandbox::new();
//! let mut vm = sandbox.run(&["--cpus", "2"]).shell();
//! assert_eq!(vm.sh("nproc").success(), "2\n");
//! let counters = vm.finish().stats;
//! ```

mod fresh;
mod process;
mod recorder;
mod sandbox;
pub mod vault;

use std::fs::File;
use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::process::Command;

pub use fresh::require_fresh;
pub use nix::sys::signal::Signal;
pub use process::{Output, Running};
pub use recorder::Recorder;
pub use sandbox::{Run, Sandbox, Shell};

/// The checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("tests/ is in the checkout")
}

/// A file or folder under `target/`, which must have been built from today's sources.
#[track_caller]
pub fn built(path: &str) -> PathBuf {
    fresh::require(&[path]);
    let path = root().join("target").join(path);
    assert!(path.exists(), "{} is missing; run the tests with `make test`", path.display());
    path
}

/// The `nsgx` command.
pub fn nsgx() -> Command {
    require_fresh();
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

/// Runs a script on the host, in a folder. It stops at the first command that fails.
#[track_caller]
pub fn bash(folder: &Path, script: &str) -> Output {
    output(Command::new("bash").current_dir(folder).args(["-ec", script]))
}

/// Starts `nsgx serve` on a port that it picks, and gives the URL of that.
#[track_caller]
pub fn start_service(command: &mut Command) -> (Running, String) {
    let mut service = Running::start(command.args(["--listen", "127.0.0.1:0"]));
    service.expect_stderr("listening on ");
    let url = service.expect_stderr(" as ");
    (service, url)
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

/// A port of the host's loopback that is free now, and that no test that is running has been given.
pub fn free_port() -> u16 {
    // Trying to bind it would hold it for as long as another thread's fork takes to exec.
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"];
    let sockets = tables.map(|table| std::fs::read_to_string(table).unwrap_or_default()).concat();
    // Only one socket can have a name, and Linux frees it when this process ends.
    let claim = |port: &u16| {
        let name = SocketAddr::from_abstract_name(format!("nsgx-tests-port-{port}"));
        UnixDatagram::bind_addr(&name.expect("it is short")).map(std::mem::forget).is_ok()
    };
    // Above the demo's, and below those that Linux gives to outgoing connections.
    (30_000..32_768)
        .filter(|port| !sockets.contains(&format!(":{port:04X} ")))
        .find(claim)
        .expect("loopback has a free port")
}

/// Reports one check, in a test that goes on, as skipped. `make test` counts and lists these.
pub fn skip(what: &str, why: &str) {
    announce(&format!("SKIPPED: {what}: {why}"));
}

/// Reports the calling test, which should then return, as skipped instead of passed.
pub fn skip_test(why: &str) {
    let thread = std::thread::current();
    let test = match ["NEXTEST_BINARY_ID", "NEXTEST_TEST_NAME"].map(std::env::var) {
        [Ok(binary), Ok(name)] => format!("{binary} {name}"),
        _ => thread.name().unwrap_or("?").into(),
    };
    announce(&format!("SKIPPED TEST: {test}: {why}"));
}

/// To the file that `scripts/test.sh` counts, or else to stderr. `eprintln!` would be captured.
fn announce(line: &str) {
    let line = format!("{}\n", line.replace('\n', " "));
    let written = match std::env::var_os("NSGX_SKIPPED") {
        Some(path) => {
            File::options().append(true).open(path).and_then(|mut f| f.write_all(line.as_bytes()))
        }
        None => std::io::stderr().write_all(line.as_bytes()),
    };
    written.expect("a skip can be reported");
}
