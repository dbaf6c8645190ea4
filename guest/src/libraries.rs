//! Makes the initrd's quote libraries the ones that programs load. A variable would be lost by any
//! program that sets its own.

mod cache;
pub mod graft;

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use cache::{CACHE, Library, X86_64_LIBRARY};
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, umask};
use nsgx_link::Job;

const IN_INITRD: &str = "/libraries";
/// Where programs find them.
pub const FOLDER: &str = "/run/nsgx/lib";
const OUR_CACHE: &str = "/run/nsgx/ld.so.cache";

/// Names and contents.
pub struct Libraries(Vec<(String, Vec<u8>)>);

impl Libraries {
    /// Call this while the initrd is the root.
    pub fn read() -> Result<Self> {
        let read = |file: fs::DirEntry| {
            Ok((file.file_name().to_string_lossy().into_owned(), fs::read(file.path())?))
        };
        fs::read_dir(IN_INITRD)?.map(|file| read(file?)).collect::<Result<_>>().map(Self)
    }

    /// Call this in the program's root. The host's folders are read-only, so they go into a copy of
    /// the loader's cache, ahead of any of the same name.
    pub fn install(self) -> Result<()> {
        // Every user loads these, whatever the program's umask.
        let programs = umask(Mode::S_IWGRP | Mode::S_IWOTH);
        let result = self.write().and_then(|()| self.replace_cache());
        umask(programs);
        result
    }

    /// The same where the root is an image.
    pub fn install_in_image(self, job: &Job) -> Result<()> {
        self.write()?;
        let names: Vec<_> = self.0.into_iter().map(|(name, _)| name).collect();
        let path = job.env.iter().rfind(|(name, _)| name == "LD_LIBRARY_PATH");
        graft::link(&File::open("/")?, &names, path.map_or("".as_ref(), |(_, path)| path))
    }

    fn write(&self) -> Result<()> {
        fs::create_dir_all(FOLDER)?;
        let write = |(name, contents): &_| fs::write(Path::new(FOLDER).join(name), contents);
        Ok(self.0.iter().try_for_each(write)?)
    }

    fn replace_cache(&self) -> Result<()> {
        let paths: Vec<_> = self.0.iter().map(|(name, _)| format!("{FOLDER}/{name}")).collect();
        let ours = self.0.iter().zip(&paths).map(|((name, _), path)| Library {
            flags: X86_64_LIBRARY,
            name: name.as_bytes(),
            path: path.as_bytes(),
        });
        let cache = cache::extend(&fs::read(CACHE).context(CACHE)?, ours.collect());
        fs::write(OUR_CACHE, cache.with_context(|| format!("{CACHE} has an unknown format"))?)?;
        let none = None::<&Path>;
        Ok(mount(Some(OUR_CACHE), CACHE, none, MsFlags::MS_BIND, none)?)
    }
}
