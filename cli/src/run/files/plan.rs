//! Works out which host paths the guest may see, and where its program is.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{AccessFlags, User, access, geteuid};
use nsgx_link::view::{Kind, Mount, View};
use nsgx_link::{STATUS_CANNOT_EXECUTE, STATUS_NOT_FOUND};

use super::host::{others_may_read, others_may_search};
use super::layout::{self, KERNEL_FOLDERS};
use super::{Access, Options, Rules, numeric_user};
use crate::oci;
use crate::run::Exit;

const SYSTEM_FOLDERS: [&str; 9] =
    ["/usr", "/etc", "/opt", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];
/// These are no working directory either.
const MORE_OF_THE_SYSTEM: [&str; 6] =
    ["/boot", "/run", "/var/lib", "/usr/local/bin", "/usr/local/sbin", "/usr/local/lib"];

/// Docker's.
const IMAGE_UMASK: u32 = 0o022;

#[derive(Default)]
struct Plan {
    rules: Rules,
    symlinks: BTreeMap<PathBuf, PathBuf>,
}

/// `hidden` are paths, without symbolic links, that the guest must never see.
/// Returns the file to execute for `name`, too.
pub fn plan(
    args: &Options,
    name: Option<&OsStr>,
    env: &BTreeMap<OsString, OsString>,
    hidden: impl Iterator<Item = PathBuf>,
) -> Result<(Option<PathBuf>, View, Rules)> {
    let (uid, gid) = numeric_user(args.user.as_deref().unwrap_or("0"))?;
    let mut plan = Plan::new(hidden);
    for folder in SYSTEM_FOLDERS.map(Path::new).into_iter().filter(|folder| folder.is_dir()) {
        if plan.is_shared(folder) {
            plan.resolve(folder)?;
        } else {
            plan.share(folder, Access::Public)?;
        }
    }
    let here = current_dir();
    let absolute = |path: &Path| match &here {
        Ok(here) => Ok(here.join(path)),
        Err(_) if path.is_absolute() => Ok(path.to_owned()),
        Err(error) => bail!("cannot find the current folder: {error}; change to another"),
    };
    let given_dir = absolute(args.dir.as_deref().unwrap_or(".".as_ref()))?;
    if args.dir.is_none() {
        refuse_too_much(&given_dir)?;
    }
    let dir = plan.share(&given_dir, Access::ReadWrite)?;
    ensure!(dir.is_dir(), "--dir names {}, which is not a folder", dir.display());
    for mount in &args.mount {
        ensure!(
            mount.sides().is_none(),
            "--mount HOST:GUEST needs --oci; without it, a path is the same in the guest"
        );
        let access = if mount.writable { Access::ReadWrite } else { Access::ReadOnly };
        plan.share(&absolute(&mount.path)?, access)?;
    }

    let bases: Vec<&Path> = [dir.as_path()].into_iter().chain(here.as_deref().ok()).collect();
    let program =
        name.map(|name| plan.find_program(name, &env[OsStr::new("PATH")], &bases)).transpose()?;
    let Plan { mut rules, mut symlinks } = plan;
    let mounts = layout::mounts(&mut rules, &mut symlinks, env.get(OsStr::new("HOME")));
    (rules.user, rules.umask) = ((uid, gid), current_umask());
    let view = View {
        dir: dir.into(),
        uid,
        gid,
        groups: Vec::new(),
        umask: rules.umask,
        mounts,
        symlinks: symlinks.into_iter().map(|(path, to)| (path.into(), to.into())).collect(),
    };
    Ok((program, view, rules))
}

/// The same for an image, which sees nothing of the host but its volumes.
pub fn plan_volumes(
    args: &Options,
    dir: PathBuf,
    user: oci::User,
    hidden: impl Iterator<Item = PathBuf>,
) -> Result<(View, Rules)> {
    let mut plan = Plan::new(hidden);
    let mut kinds = BTreeMap::from([(PathBuf::from("/"), Kind::Image)]);
    // The host allows a path the most that any mount of it does.
    let (writable, others): (Vec<_>, _) = args.mount.iter().partition(|mount| mount.writable);
    for mount in others.into_iter().chain(writable) {
        let host = std::path::absolute(mount.sides().map_or(&*mount.path, |(host, _)| host))?;
        let source =
            plan.share(&host, if mount.writable { Access::ReadWrite } else { Access::ReadOnly })?;
        if source.is_file() {
            plan.rules.mounted_files.insert(source.clone());
        }
        let is_plain = host.components().all(|part| part != Component::ParentDir);
        let guest = mount
            .sides()
            .map_or(if is_plain { &*host } else { &source }, |(_, guest)| guest)
            .to_owned();
        let shown = guest.display().to_string();
        let has_option = mount.sides().is_some() && shown.contains(':');
        ensure!(!has_option, "--mount ends in {shown}, but its only options are :ro and :rw");
        let kind = Kind::Volume { source: source.into(), writable: mount.writable };
        ensure!(kinds.insert(guest, kind).is_none(), "the guest has a mount on {shown} already");
    }
    let oci::User { uid, gid, groups, .. } = user;
    (plan.rules.user, plan.rules.umask) = ((uid, gid), IMAGE_UMASK);
    let mounts = kinds.into_iter().map(|(path, kind)| Mount { path: path.into(), kind }).collect();
    let view = View {
        dir: dir.into(),
        uid,
        gid,
        groups,
        umask: IMAGE_UMASK,
        mounts,
        symlinks: Vec::new(),
    };
    Ok((view, plan.rules))
}

fn current_umask() -> u32 {
    // Reading it means setting it.
    let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
    umask(mask);
    mask.bits()
}

/// A shell often just happens to be in such a folder, so being there is no consent to share it.
fn refuse_too_much(here: &Path) -> Result<()> {
    // Sharing it will fail, and say why.
    let Ok(here) = here.canonicalize() else { return Ok(()) };
    let holds = |path: &Path| path.canonicalize().is_ok_and(|path| path.starts_with(&here));
    // Under sudo the home is not the caller's.
    let accounts = [geteuid(), here.metadata()?.uid().into()];
    let accounts = accounts.map(|uid| User::from_uid(uid).ok().flatten().map(|user| user.dir));
    let homes = [std::env::home_dir(), Some("/home".into()), Some("/root".into())];
    let is_home = here.parent() == Path::new("/home").canonicalize().ok().as_deref();
    let mut system = SYSTEM_FOLDERS.iter().chain(&MORE_OF_THE_SYSTEM);
    let what = if here.starts_with("/etc") || system.any(|folder| holds(folder.as_ref())) {
        "the host's system"
    } else if is_home || homes.iter().chain(&accounts).flatten().any(|home| holds(home)) {
        "a whole home folder"
    } else {
        return Ok(());
    };
    bail!(
        "starting in {here:?} would let the guest read and write {what}; change to the program's \
         own folder, or give `--dir .` if you mean it"
    )
}

/// The shell's name for the current folder, if it is true, so that the guest knows that name too.
fn current_dir() -> io::Result<PathBuf> {
    let real = std::env::current_dir()?;
    let named = std::env::var_os("PWD").map(PathBuf::from).filter(|path| path.is_absolute());
    Ok(named.filter(|path| path.canonicalize().is_ok_and(|path| path == real)).unwrap_or(real))
}

impl Plan {
    fn new(hidden: impl Iterator<Item = PathBuf>) -> Self {
        let mut plan = Self::default();
        hidden.for_each(|path| plan.rules.set(path, Access::Hidden));
        for folder in KERNEL_FOLDERS {
            plan.rules.set(folder.into(), Access::Passage);
        }
        plan
    }

    /// Shares an absolute path, and returns it without symbolic links.
    fn share(&mut self, path: &Path, access: Access) -> Result<PathBuf> {
        let cannot = || format!("cannot share {}", path.components().as_path().display());
        let real = self.resolve(path).with_context(cannot)?;
        let is_kernels = KERNEL_FOLDERS.iter().any(|folder| real.starts_with(folder));
        if is_kernels && !real.starts_with("/dev/shm") {
            bail!("{}: the guest has its own /dev, /proc and /sys; choose another path", cannot());
        }
        if self.rules.access(&real) == Access::Hidden {
            bail!(
                "{}: the guest never sees the state folder or the cache of images; keep them apart with --dir or --state",
                cannot()
            );
        }
        ensure!(real.is_dir() || real.is_file(), "{}: it is neither a folder nor a file", cannot());
        if let Some(closed) = self.closed_folder_above(&real) {
            self.rules.set(closed.into(), Access::Passage);
        }
        self.rules.set(real.clone(), access);
        Ok(real)
    }

    /// Like `canonicalize`, but notes each link on the way, for the guest to make too.
    fn resolve(&mut self, path: &Path) -> io::Result<PathBuf> {
        // This also rules out a loop of links.
        path.metadata()?;
        let mut real = PathBuf::new();
        for part in path.components() {
            match part {
                Component::ParentDir => drop(real.pop()),
                part => real.push(part),
            }
            if let Ok(target) = real.read_link() {
                let link = real.clone();
                real.pop();
                real = self.resolve(&real.join(&target))?;
                self.symlinks.insert(link, target);
            }
        }
        Ok(real)
    }

    fn is_shared(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|path| match self.rules.access(&path) {
            Access::Public => {
                self.closed_folder_above(&path).is_none()
                    && path.metadata().is_ok_and(|file| others_may_read(&file))
            }
            access => access >= Access::ReadOnly,
        })
    }

    /// The highest part of a system folder on the way to `path` that not every user may enter.
    fn closed_folder_above<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let public = path.ancestors().skip(1).filter(|at| self.rules.access(at) == Access::Public);
        public.filter(|at| at.metadata().is_ok_and(|folder| !others_may_search(&folder))).last()
    }

    /// Finds the program as a shell would, and shares its file if no shared folder has it.
    /// `bases` are the folders to which its name may be relative, the working directory first.
    fn find_program(&mut self, name: &OsStr, path: &OsStr, bases: &[&Path]) -> Result<PathBuf> {
        let is_path = name.as_bytes().contains(&b'/');
        let mut places: Vec<PathBuf> = match is_path {
            true => bases.iter().map(|base| base.join(name)).collect(),
            false => std::env::split_paths(path).map(|at| bases[0].join(at).join(name)).collect(),
        };
        places.retain(|place| {
            if is_path {
                !matches!(place.metadata(), Err(error) if error.kind() == ErrorKind::NotFound)
            } else {
                place.is_file()
            }
        });
        if !is_path {
            // A wrapper elsewhere on PATH would not find its other files in the guest.
            places.sort_by_key(|at| (access(at, AccessFlags::X_OK).is_err(), !self.is_shared(at)));
        }
        let shown = name.display();
        let Some(found) = places.into_iter().next() else {
            let cause = match is_path {
                true => "no such file".into(),
                false if bases[0].join(name).is_file() => format!("not on PATH; try ./{shown}"),
                false => "command not found".into(),
            };
            bail!(Exit(STATUS_NOT_FOUND, format!("{shown}: {cause}")));
        };
        let refuse = |cause: &str| Exit(STATUS_CANNOT_EXECUTE, format!("{shown}: {cause}"));
        let real = self.resolve(&found).map_err(|error| refuse(&error.to_string()))?;
        ensure!(!real.is_dir(), refuse("is a directory"));
        ensure!(
            real.is_file() && access(&real, AccessFlags::X_OK).is_ok(),
            refuse("permission denied; it is not an executable file")
        );
        if self.is_shared(&real) && is_path && found == bases[0].join(name) {
            // Scripts see the name that they were called by.
            if !Path::new(name).components().any(|part| part == Component::ParentDir) {
                return Ok(name.into());
            }
        } else if !self.is_shared(&real) {
            self.share(&real, Access::ReadOnly)?;
        }
        // The guest lacks folders that the path only passes through on its way up.
        let goes_up = found.components().any(|part| part == Component::ParentDir);
        Ok(if goes_up { real } else { found })
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: Options,
    }

    #[test]
    fn the_host_lets_the_guest_write_only_the_working_directory() {
        let folder = tempfile::tempdir().unwrap();
        let dir = folder.path().canonicalize().unwrap();
        let command = Command::parse_from(["run", "--dir", dir.to_str().unwrap()]);
        let env = [("PATH".into(), "/bin".into())].into();
        let (_, _, rules) = plan(&command.args, None, &env, std::iter::empty()).unwrap();
        let writable = rules.shared().filter(|(_, access)| *access == Access::ReadWrite);
        assert_eq!(writable.map(|(path, _)| path).collect::<Vec<_>>(), [&dir]);
        for path in ["/usr/bin/env", "/etc/passwd"] {
            assert_eq!(rules.access(path.as_ref()), Access::Public);
        }
        for path in ["/proc/self", "/dev/null", "/var/log", "/run"] {
            assert!(!rules.shows(path.as_ref()), "{path}");
        }
    }

    #[test]
    fn a_share_in_a_closed_system_folder_opens_only_the_way_to_it() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        for (path, mode) in [("closed/open/work", 0o755), ("closed", 0o700), ("", 0o755)] {
            fs::create_dir_all(top.join(path)).unwrap();
            fs::set_permissions(top.join(path), Permissions::from_mode(mode)).unwrap();
        }
        let mut plan = Plan::default();
        plan.share(&top, Access::Public).unwrap();
        assert!(!plan.is_shared(&top.join("closed/open/work")));
        plan.share(&top.join("closed/open/work"), Access::ReadWrite).unwrap();
        assert!(plan.rules.shows(&top.join("closed/open")));
        assert!(!plan.rules.shows(&top.join("closed/open/beside")));
        assert_eq!(plan.rules.access(&top.join("closed")), Access::Passage);
    }
}
