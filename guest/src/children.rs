//! Init inherits every orphan, so one thread waits for all processes, and tells who wants to know.

use std::collections::BTreeMap;
use std::io;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::sys;

/// `None` once the last process has been ended.
type Waiters = Option<BTreeMap<Pid, mpsc::Sender<u8>>>;

fn waiters() -> MutexGuard<'static, Waiters> {
    static WAITERS: Mutex<Waiters> = Mutex::new(Some(BTreeMap::new()));
    WAITERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The status comes as a shell would give it, while a thread is in [`reap_until`].
pub fn spawn(command: &mut Command) -> io::Result<(Pid, mpsc::Receiver<u8>)> {
    // Held throughout: if the exec fails, `spawn` must be the one to reap the child.
    let mut waiters = waiters();
    let waiters = waiters.as_mut().ok_or_else(|| io::Error::other("the VM is ending"))?;
    let pid = Pid::from_raw(command.spawn()?.id().cast_signed());
    let (sender, status) = mpsc::channel();
    waiters.insert(pid, sender);
    Ok((pid, status))
}

/// Waits for this process, and then ends all others.
pub fn reap_until(last: Pid) {
    let reap = |pid, waiters: &mut Waiters| {
        if let Some((status, waiter)) = sys::reap(pid).zip(waiters.as_mut()?.remove(&pid)) {
            let _ = waiter.send(status);
        }
        Some(pid)
    };
    let mut ended = std::iter::from_fn(sys::next_ended);
    ended.find(|&pid| reap(pid, &mut waiters()) == Some(last));
    let mut waiters = waiters().take();
    // With nothing left to kill this fails, which is as good.
    let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
    ended.for_each(|pid| _ = reap(pid, &mut waiters));
}
