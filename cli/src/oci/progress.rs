//! Says how far a layer has come: on a terminal in one line that changes, elsewhere now and then.

use std::cell::Cell;
use std::io::{self, IsTerminal, Read, Write};
use std::time::{Duration, Instant};

use crate::message::tell;

pub struct Progress {
    name: String,
    size: u64,
    is_terminal: bool,
    shown: Cell<Option<Instant>>,
}

impl Progress {
    pub fn new(name: String, size: u64) -> Self {
        Self { name, size, is_terminal: io::stderr().is_terminal(), shown: Cell::new(None) }
    }

    pub fn show(&self, doing: &str, done: u64) {
        let pause = Duration::from_millis(if self.is_terminal { 100 } else { 5000 });
        if self.shown.get().is_some_and(|at| at.elapsed() < pause) {
            return;
        }
        self.shown.set(Some(Instant::now()));
        let [done, size] = [done, self.size].map(|bytes| bytes as f64 / f64::from(1 << 20));
        let line = format!("{doing} {}: {done:.1} of {size:.1} MiB", self.name);
        if self.is_terminal {
            let _ = write!(io::stderr(), "\r\x1b[Knsgx: {line}");
        } else {
            tell(&line);
        }
    }

    /// Shows what is read through it.
    pub fn watch<R: Read>(&self, reader: R) -> impl Read {
        Watched(self, reader, 0)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_terminal && self.shown.get().is_some() {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}

struct Watched<'a, R>(&'a Progress, R, u64);

impl<R: Read> Read for Watched<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.show("unpacking", self.2);
        self.1.read(buffer).inspect(|&size| self.2 += size as u64)
    }
}
