//! The user's terminal. When the program has one in the guest, ours only relays bytes.

use std::io::{IsTerminal, stderr, stdin, stdout};
use std::sync::atomic::Ordering;

use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, tcgetpgrp};
use nsgx_link::Window;

use crate::message;

/// The program gets a terminal if nsgx is in the foreground of one, with stdin and stdout on it.
pub fn detect() -> Option<Window> {
    (stdout().is_terminal() && tcgetpgrp(stdin()) == Ok(getpgrp())).then(window)
}

/// Whether stdin is a terminal that another job has.
pub fn is_in_background() -> bool {
    tcgetpgrp(stdin()).is_ok_and(|group| group.as_raw() > 0 && group != getpgrp())
}

pub fn window() -> Window {
    let size = terminal_size::terminal_size_of(stdout());
    let (columns, rows) = size.map_or((80, 24), |(width, height)| (width.0, height.0));
    Window { rows, columns }
}

/// Raw mode, until dropped.
pub struct Raw(Termios);

impl Raw {
    pub fn enter() -> Option<Self> {
        let saved = tcgetattr(stdin()).ok()?;
        let mut raw = saved.clone();
        cfmakeraw(&mut raw);
        // Waiting for a stalled terminal's output would keep signals from being served.
        tcsetattr(stdin(), SetArg::TCSANOW, &raw).ok()?;
        message::IS_RAW.store(stderr().is_terminal(), Ordering::Relaxed);
        Some(Self(saved))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // The terminal may have hung up.
        let _ = tcsetattr(stdin(), SetArg::TCSANOW, &self.0);
        message::IS_RAW.store(false, Ordering::Relaxed);
    }
}
