//! A value that is made of files, and made again when they change.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, RwLock};
use std::time::Duration;

use anyhow::Result;

use crate::message::tell;

pub const PERIOD: Duration = Duration::from_secs(1);
const UNPOISONED: &str = "nothing panics while it is locked";

/// Each file, with its inode, size and time of change. Links are followed, as Kubernetes swaps them.
type Stamp = Vec<(PathBuf, Option<(u64, u64, i64, i64)>)>;

pub struct Watched<T> {
    what: &'static str,
    paths: Vec<PathBuf>,
    load: Box<dyn Fn() -> Result<T> + Send + Sync>,
    value: RwLock<Arc<T>>,
    looks: Mutex<Looks>,
}

struct Looks {
    last: Stamp,
    loaded: Stamp,
    has_failed: bool,
}

impl<T> Watched<T> {
    pub fn new(
        what: &'static str,
        paths: Vec<PathBuf>,
        load: impl Fn() -> Result<T> + Send + Sync + 'static,
    ) -> Result<Self> {
        let last = stamp(&paths);
        let looks = Looks { loaded: last.clone(), last, has_failed: false }.into();
        Ok(Self { what, paths, value: Arc::new(load()?).into(), load: Box::new(load), looks })
    }

    pub fn get(&self) -> Arc<T> {
        self.value.read().expect(UNPOISONED).clone()
    }

    /// Loads the files once they have stood still for a period: half of a policy may be a laxer one.
    /// False while they can't be loaded, and the value is the last that could.
    pub fn refresh(&self) -> bool {
        let (mut looks, now) = (self.looks.lock().expect(UNPOISONED), stamp(&self.paths));
        if now == looks.last && now != looks.loaded {
            let loaded = (self.load)();
            if stamp(&self.paths) == now {
                (looks.loaded, looks.has_failed) = (now.clone(), loaded.is_err());
                match loaded {
                    Ok(value) => {
                        *self.value.write().expect(UNPOISONED) = value.into();
                        tell(&format!("reloaded {}", self.what));
                    }
                    Err(error) => tell(&format!("kept {} of before: {error:#}", self.what)),
                }
            }
        }
        looks.last = now;
        !looks.has_failed
    }
}

fn stamp(paths: &[PathBuf]) -> Stamp {
    let inside = paths.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    let facts = |file: fs::Metadata| (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    let look = |path: PathBuf| {
        let found = path.metadata().ok().map(facts);
        (path, found)
    };
    let mut stamp: Stamp = paths.iter().cloned().chain(inside).map(look).collect();
    stamp.sort();
    stamp
}
