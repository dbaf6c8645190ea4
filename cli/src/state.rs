//! The state folder: the emulated chip's secret, its root certificate and the development ID key.
//! Sealed data is lost with these, so a file that exists is never replaced.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use p384::ecdsa::SigningKey;
use p384::pkcs8::{EncodePrivateKey, LineEnding};

const VERSION: &str = "nsgx state 1";
/// How many failed runs keep their boot logs.
const KEPT_RUNS: usize = 10;
/// A run's folder is named by this and so many random characters. `runs/` may be the user's too.
const RUN_PREFIX: &str = "nsgx-run-";
const RUN_RANDOM: usize = 10;

pub struct State {
    /// Without symbolic links.
    pub folder: PathBuf,
    pub chip_secret: [u8; 32],
}

/// `$XDG_STATE_HOME/nsgx`, which by default is under the home folder.
pub fn default_folder() -> Option<PathBuf> {
    Some(xdg_folder("XDG_STATE_HOME", ".local/state")?.join("nsgx"))
}

/// The folder that a variable names, or else its default under the home folder.
pub fn xdg_folder(variable: &str, default: &str) -> Option<PathBuf> {
    let set = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    set.or_else(|| Some(std::env::home_dir()?.join(default)))
}

/// The one that `--state` names, or the default.
pub fn folder(given: Option<&Path>) -> Result<PathBuf> {
    given.map(Into::into).or_else(default_folder).context("there is no home folder; give --state")
}

impl State {
    /// Opens the folder, making what is missing. Any number of processes may do so at once.
    pub fn open(folder: &Path) -> Result<Self> {
        let open = || -> Result<Self> {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let folder = folder.canonicalize()?;
            refuse_if_damaged(&folder)?;
            let secret = read_or_create(&folder, "chip-secret", || Ok(random::<32>()?.to_vec()))?;
            let chip_secret = secret.try_into().map_err(|found: Vec<u8>| {
                let size = found.len();
                anyhow!("chip-secret has {size} bytes, not 32; restore it, or remove the folder")
            })?;
            read_or_create(&folder, "id-key.pem", || {
                let key = SigningKey::from_slice(&random::<48>()?)?;
                Ok(key.to_pkcs8_pem(LineEnding::LF)?.as_bytes().to_vec())
            })?;
            // These come last, so that either shows that the keys were there.
            read_or_create(&folder, "trust-root.pem", || {
                Ok(nsgx_emulator::trust_root_pem(&chip_secret)?.into())
            })?;
            read_or_create(&folder, "version", || Ok(format!("{VERSION}\n").into()))?;
            Ok(Self { folder, chip_secret })
        };
        open().with_context(|| format!("cannot use the state folder {}", folder.display()))
    }

    pub fn id_key(&self) -> Result<SigningKey> {
        crate::image::read_id_key(&self.folder.join("id-key.pem"))
    }

    /// Makes a folder for one VM's files. It is in here because they hold the chip's secret.
    pub fn new_run(&self) -> Result<RunFolder> {
        let runs = self.folder.join("runs");
        let create = || -> Result<RunFolder> {
            DirBuilder::new().recursive(true).mode(0o700).create(&runs)?;
            prune(&runs)?;
            let private = fs::Permissions::from_mode(0o700);
            let mut builder = tempfile::Builder::new();
            builder.prefix(RUN_PREFIX).rand_bytes(RUN_RANDOM).permissions(private);
            let path = builder.tempdir_in(&runs)?;
            let handle = File::open(path.path())?;
            // Where the filesystem has no locks, `prune` fails to take one too.
            let _ = handle.lock();
            Ok(RunFolder { path: path.keep(), handle, keep_log: false })
        };
        create().with_context(|| format!("cannot make a folder in {}", runs.display()))
    }
}

/// A new key in place of a lost one would hide the loss until sealed data fails to open.
fn refuse_if_damaged(folder: &Path) -> Result<()> {
    let has = |name: &str| folder.join(name).try_exists().with_context(|| name.to_owned());
    let has_version = has("version")?;
    if has_version {
        let version = fs::read(folder.join("version")).context("version")?;
        let version = String::from_utf8_lossy(&version);
        ensure!(
            version.trim_end() == VERSION,
            "its file `version` says {:.40?}, not {VERSION:?}; \
             use the nsgx that made it, or another folder with --state",
            version.trim_end()
        );
    }
    if has_version || has("trust-root.pem")? {
        for key in ["chip-secret", "id-key.pem"] {
            ensure!(
                has(key)?,
                "{key} is gone, and sealed data opens only with it; restore {key} from a backup, \
                 or start anew in another folder with --state"
            );
        }
    }
    Ok(())
}

/// A running VM's private folder, removed on drop.
pub struct RunFolder {
    pub path: PathBuf,
    /// The open folder. Its lock shows that the run is alive.
    pub handle: File,
    /// Leave the boot log behind.
    pub keep_log: bool,
}

impl RunFolder {
    pub fn boot_log(&self) -> PathBuf {
        self.path.join("boot.log")
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        remove_run(&self.path, self.keep_log.then(|| self.boot_log()));
    }
}

/// A run makes only files. Whatever stays is pruned later.
fn remove_run(folder: &Path, except: Option<PathBuf>) {
    for file in fs::read_dir(folder).into_iter().flatten().flatten() {
        if Some(file.path()) != except {
            let _ = fs::remove_file(file.path());
        }
    }
    let _ = fs::remove_dir(folder);
}

fn is_run(entry: &fs::DirEntry) -> bool {
    let name = entry.file_name();
    let random = name.to_str().and_then(|name| name.strip_prefix(RUN_PREFIX)).unwrap_or_default();
    random.len() == RUN_RANDOM
        && random.bytes().all(|byte| byte.is_ascii_alphanumeric())
        && entry.file_type().is_ok_and(|kind| kind.is_dir())
}

/// Removes all but the newest folders of runs that failed or were killed.
fn prune(runs: &Path) -> Result<()> {
    let mut ended: Vec<(Duration, PathBuf)> = fs::read_dir(runs)?
        .flatten()
        .filter(is_run)
        .filter_map(|run| Some((run.metadata().ok()?.modified().ok()?.elapsed().ok()?, run.path())))
        .filter(|(_, path)| File::open(path).is_ok_and(|folder| folder.try_lock().is_ok()))
        .collect();
    ended.sort();
    for (age, path) in ended.iter().skip(KEPT_RUNS) {
        // A very new one may not be locked yet. Another process may be pruning too.
        if *age > Duration::from_secs(60) {
            remove_run(path, None);
        }
    }
    Ok(())
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("no random numbers: {error}"))?;
    Ok(bytes)
}

/// A file appears whole or not at all, with mode 0600. If two make it at once, both get the first.
fn read_or_create(
    folder: &Path,
    name: &str,
    make: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let path = folder.join(name);
    let read = || {
        if !path.try_exists()? {
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&make()?)?;
            file.as_file().sync_all()?;
            match file.persist_noclobber(&path) {
                Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => bail!(lost.error),
                _ => File::open(folder)?.sync_all()?,
            }
        }
        Ok(fs::read(&path)?)
    };
    read().with_context(|| name.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn racing_runs_agree_on_one_private_state() {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("new/state");
        let open =
            || State::open(&folder).map(|state| (state.chip_secret, state.id_key().unwrap()));
        let seen: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..4).map(|_| scope.spawn(open)).collect();
            threads.into_iter().map(|thread| thread.join().unwrap().unwrap()).collect()
        });
        assert!(seen.iter().all(|state| *state == seen[0]));
        let modes: Vec<_> = fs::read_dir(&folder)
            .unwrap()
            .map(|file| file.unwrap().metadata().unwrap().permissions().mode() & 0o777)
            .collect();
        assert_eq!(modes, [0o600; 4]);
    }

    #[test]
    fn a_damaged_or_newer_state_is_refused_and_left_alone() {
        for (name, content, cause) in
            [("chip-secret", "short", "5 bytes"), ("version", "nsgx state 2\n", "nsgx state 2")]
        {
            let folder = tempfile::tempdir().unwrap();
            fs::write(folder.path().join(name), content).unwrap();
            let error = format!("{:#}", State::open(folder.path()).err().unwrap());
            assert!(error.contains(cause), "{error}");
            assert_eq!(fs::read_to_string(folder.path().join(name)).unwrap(), content);
        }
    }

    #[test]
    fn a_lost_key_is_refused_and_not_made_anew() {
        for key in ["chip-secret", "id-key.pem"] {
            for also_lost in [None, Some("trust-root.pem"), Some("version")] {
                let folder = tempfile::tempdir().unwrap();
                State::open(folder.path()).unwrap();
                for name in also_lost.into_iter().chain([key]) {
                    fs::remove_file(folder.path().join(name)).unwrap();
                }
                let error = format!("{:#}", State::open(folder.path()).err().unwrap());
                assert!(error.contains(&format!("restore {key}")), "{error}");
                assert!(!folder.path().join(key).exists());
            }
        }
    }

    #[test]
    fn only_the_oldest_of_our_own_runs_are_pruned() {
        let folder = tempfile::tempdir().unwrap();
        let state = State::open(folder.path()).unwrap();
        let fill_and_age = |path: &Path, days: u64| {
            fs::write(path.join("boot.log"), "text").unwrap();
            let time = std::time::SystemTime::now() - Duration::from_secs(days * 86_400);
            File::open(path).unwrap().set_modified(time).unwrap();
        };
        let runs = state.folder.join("runs");
        let names = (0..25).map(|n| format!("exp{n:03}")).chain(["nsgx-run-saved".into()]);
        let theirs: Vec<_> = names.map(|name| runs.join(name)).collect();
        for path in &theirs {
            fs::create_dir_all(path).unwrap();
            fill_and_age(path, 100);
        }
        let ours = [(); 12].map(|()| state.new_run().unwrap()).map(|mut run| {
            run.keep_log = true;
            fs::write(run.boot_log(), "text").unwrap();
            run.path.clone()
        });
        ours.iter().zip(1..).for_each(|(path, days)| fill_and_age(path, days));
        state.new_run().unwrap();
        assert!(theirs.iter().all(|path| path.join("boot.log").exists()));
        assert_eq!(ours.map(|path| path.exists()), std::array::from_fn(|n| n < KEPT_RUNS));
    }
}
