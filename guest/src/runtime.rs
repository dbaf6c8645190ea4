//! `nsgx-runtime`: stands before an OCI runtime, and gives each container that has the enclave
//! device what it needs for quotes. Intel's quoting enclaves can't make them here.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::libraries::{self, graft};
use crate::service;

pub const NAME: &str = "nsgx-runtime";
const LIBRARIES: &str = "/usr/lib/nsgx-guest";
/// The name that Intel's webhook and manifests give to the container of Intel's AESM service.
const INTELS_SERVICE: &str = "aesmd";

pub fn run() -> Result<()> {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    if let Some(bundle) = bundle(&args) {
        prepare(&bundle)
            .with_context(|| format!("cannot prepare the bundle {}", bundle.display()))?;
    }
    let runtime = std::env::var_os("NSGX_OCI_RUNTIME").unwrap_or("crun".into());
    Err(Command::new(&runtime).args(args).exec())
        .context(format!("cannot run {}", runtime.display()))
}

/// That of a command which makes a container. containerd, CRI-O and podman all name it.
fn bundle(args: &[OsString]) -> Option<PathBuf> {
    let mut rest = args.iter().skip_while(|arg| *arg != "create" && *arg != "run");
    while let Some(arg) = rest.next() {
        if arg == "--bundle" || arg == "-b" {
            return rest.next().map(PathBuf::from);
        } else if let Some(path) = arg.to_str().and_then(|arg| arg.strip_prefix("--bundle=")) {
            return Some(path.into());
        }
    }
    None
}

fn prepare(bundle: &Path) -> Result<()> {
    let path = bundle.join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path)?)?;
    let device = fs::metadata("/dev/nsgx").map(|it| std::os::unix::fs::MetadataExt::rdev(&it));
    if device.is_ok_and(|device| equip(&mut config, device)) {
        let root =
            File::open(bundle.join(config["root"]["path"].as_str().context("it has no root")?))?;
        let names = fs::read_dir(LIBRARIES)?.flatten().filter(|file| !file.path().is_symlink());
        let names: Vec<_> = names.filter_map(|file| file.file_name().into_string().ok()).collect();
        let library_path = list(&config["process"]["env"])
            .filter_map(|variable| variable.as_str()?.strip_prefix("LD_LIBRARY_PATH="));
        graft::link(&root, &names, library_path.last().unwrap_or_default().as_ref())?;
        fs::write(path, config.to_string())?;
    }
    Ok(())
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn push(array: &mut Value, item: Value) {
    *array = list(array).cloned().chain([item]).collect();
}

/// Adds `/dev/nsgx`, which has that number, and the mounts. Returns whether the container wants them.
fn equip(config: &mut Value, device: u64) -> bool {
    let has = |config: &Value, path| list(&config["linux"]["devices"]).any(|it| it["path"] == path);
    // A privileged container has every device. One that has the node's /run too is the node's own
    // business, and a mount in there could fail, or spread to the node.
    let is_run = |mount: &Value| {
        ["/run", "/var/run"]
            .iter()
            .any(|run| mount["source"].as_str().map(Path::new) == Some(run.as_ref()))
    };
    if !has(config, "/dev/sgx_enclave") || list(&config["mounts"]).any(is_run) {
        return false;
    }
    if !has(config, "/dev/nsgx") {
        let (major, minor) = (libc::major(device), libc::minor(device));
        let node = json!({"path": "/dev/nsgx", "type": "c", "major": major, "minor": minor, "fileMode": 0o666});
        let rule =
            json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rw"});
        push(&mut config["linux"]["devices"], node);
        push(&mut config["linux"]["resources"]["devices"], rule);
    }
    // Read-only, so that no container can put a socket of its own in the place of the node's.
    let bind = |source: &str, destination: &str| {
        let options = ["rbind", "rprivate", "ro", "nosuid", "nodev"];
        json!({"destination": destination, "type": "bind", "source": source, "options": options})
    };
    // Intel's service may run, with a socket that nobody else sees.
    let sockets = match config["annotations"]["io.kubernetes.cri.container-name"] == INTELS_SERVICE
    {
        true => json!({"destination": service::INTELS_FOLDER, "type": "tmpfs", "source": "tmpfs"}),
        false => bind(service::FOLDER, service::INTELS_FOLDER),
    };
    let is_socket = |mount: &&Value| {
        let path = Path::new(mount["destination"].as_str().unwrap_or_default());
        [service::FOLDER, service::INTELS_FOLDER].iter().any(|folder| path.starts_with(folder))
    };
    let others = list(&config["mounts"]).filter(|mount| !is_socket(mount)).cloned();
    config["mounts"] = others.chain([bind(LIBRARIES, libraries::FOLDER), sockets]).collect();
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn equipped(name: &str, device: &str) -> Option<Value> {
        let mut config = json!({
            "annotations": {"io.kubernetes.cri.container-name": name},
            "linux": {"devices": [{"path": device}]},
            "mounts": [{"destination": "/data"}, {"destination": "/var/run/aesmd", "source": "/empty"}],
        });
        equip(&mut config, libc::makedev(10, 260)).then_some(config)
    }

    #[test]
    fn only_a_container_with_the_device_gets_the_nodes_socket() {
        assert_eq!(equipped("app", "/dev/fuse"), None);
        let config = equipped("app", "/dev/sgx_enclave").unwrap();
        let sources: Vec<_> = list(&config["mounts"]).map(|it| it["source"].as_str()).collect();
        assert_eq!(sources, [None, Some(LIBRARIES), Some("/run/aesmd")]);
        assert_eq!(config["linux"]["resources"]["devices"][0]["minor"], 260);
    }

    #[test]
    fn a_container_with_the_nodes_run_is_left_alone() {
        let devices = json!({"devices": [{"path": "/dev/sgx_enclave"}]});
        assert!(!equip(&mut json!({"linux": devices, "mounts": [{"source": "/var/run/"}]}), 0));
    }

    #[test]
    fn intels_service_gets_a_folder_of_its_own() {
        let config = equipped("aesmd", "/dev/sgx_enclave").unwrap();
        assert_eq!(config["mounts"][2]["type"], "tmpfs");
        assert_eq!(list(&config["mounts"]).count(), 3);
    }

    #[test]
    fn only_the_making_of_a_container_has_a_bundle() {
        let found = |line: &str| bundle(&line.split(' ').map(OsString::from).collect::<Vec<_>>());
        assert_eq!(
            found("--root /r --log l create --bundle /b --pid-file p id"),
            Some("/b".into())
        );
        assert_eq!(found("run --bundle=/b id"), Some("/b".into()));
        assert_eq!(found("--root /r delete --force id"), None);
    }
}
