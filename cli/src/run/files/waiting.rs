//! Requests for locks that can't be answered at once: those that wait for the lock, and those that
//! have it and wait for the guest's agent to drop caches. No thread blocks for either.

use std::collections::{BTreeMap, VecDeque};
use std::io::Result;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc;
use nsgx_link::view::Chore;
use virtiofsd::fuse::{IoctlOut, LkIn};
use vm_memory::ByteValued;

use super::host;
use super::locks::Owner;
use super::tree::Tree;

/// Each takes a place in the device's queue, which other requests need too.
pub const MAX_BLOCKED: usize = 512;
/// Only a guest whose agent never answers gets this far behind.
const MAX_STEPS: usize = 1 << 20;
/// How often the agent looks for signals to the threads that wait.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

struct Blocked<R> {
    request: R,
    lock: LkIn,
    thread: u32,
}

enum Step<R> {
    Refresh(u64),
    Grant(R),
}

/// What the agent is doing.
#[derive(Clone, Copy, PartialEq)]
enum Errand {
    Refresh,
    /// For this one of the blocked.
    Watch(u64),
}

/// `R` is a request, as the device needs it to reply.
pub struct Waiting<R> {
    /// In the order of their coming.
    blocked: BTreeMap<u64, Blocked<R>>,
    last_number: u64,
    steps: VecDeque<Step<R>>,
    /// The agent's request for a chore.
    agent: Option<R>,
    errand: Option<Errand>,
    /// Those of the blocked that this round has yet to watch, and when the last was.
    unwatched: Vec<u64>,
    last_watch: Instant,
    /// For the device to send.
    pub replies: Vec<(R, Result<Vec<u8>>)>,
}

impl<R> Waiting<R> {
    pub fn new() -> Self {
        Self {
            blocked: BTreeMap::new(),
            last_number: 0,
            steps: VecDeque::new(),
            agent: None,
            errand: None,
            unwatched: Vec::new(),
            last_watch: Instant::now(),
            replies: Vec::new(),
        }
    }

    /// While this holds, call `retry` now and then: nothing tells when the host lets a lock go.
    pub fn has_blocked(&self) -> bool {
        !self.blocked.is_empty()
    }

    /// `waiter` is the guest's thread, if it wants to wait.
    pub fn set_lock(&mut self, tree: &mut Tree, request: R, lock: LkIn, waiter: Option<u32>) {
        let unlocks = lock.lk.type_.cast_signed() == libc::F_UNLCK;
        if self.steps.len() >= MAX_STEPS && !unlocks {
            return self.replies.push((request, Err(Errno::ENOLCK.into())));
        }
        match (tree.set_lock(&lock), waiter) {
            (Err(error), Some(thread)) if host::errno(&error) == Errno::EAGAIN => {
                if self.would_deadlock(tree, &lock) {
                    self.replies.push((request, Err(Errno::EDEADLK.into())));
                } else if self.blocked.len() >= MAX_BLOCKED {
                    self.replies.push((request, Err(Errno::ENOLCK.into())));
                } else {
                    self.last_number += 1;
                    self.blocked.insert(self.last_number, Blocked { request, lock, thread });
                }
            }
            (Ok(_), _) if unlocks => {
                self.replies.push((request, Ok(Vec::new())));
            }
            (result, _) => self.settle(request, result),
        }
    }

    /// As in Linux, only `fcntl` locks are followed.
    fn would_deadlock(&self, tree: &Tree, lock: &LkIn) -> bool {
        let blocker = |lock: &LkIn| tree.blocker(lock).map(|(owner, _)| owner);
        let next = |owner: &Owner| {
            blocker(&self.blocked.values().find(|at| Owner::of(&at.lock) == *owner)?.lock)
        };
        let asker = Owner::of(lock);
        let chain = std::iter::successors(blocker(lock).filter(|_| !asker.is_flock), next);
        chain.take(self.blocked.len() + 1).any(|owner| owner == asker)
    }

    fn settle(&mut self, request: R, result: Result<Vec<u64>>) {
        match result {
            // It also waits for earlier refreshes, which it may rely on.
            Ok(outdated) => {
                self.steps.extend(outdated.into_iter().map(Step::Refresh));
                self.steps.push_back(Step::Grant(request));
            }
            Err(error) => self.replies.push((request, Err(error))),
        }
    }

    pub fn retry(&mut self, tree: &mut Tree) {
        for (number, blocked) in std::mem::take(&mut self.blocked) {
            match tree.set_lock(&blocked.lock) {
                Err(error) if host::errno(&error) == Errno::EAGAIN => {
                    self.blocked.insert(number, blocked);
                }
                result => self.settle(blocked.request, result),
            }
        }
    }

    /// The agent has done its chore, and asks for the next.
    pub fn agent_returns(&mut self, request: R, answer: bool) {
        if self.agent.is_some() {
            return self.replies.push((request, Err(Errno::EBUSY.into())));
        }
        self.agent = Some(request);
        if let Some(Errand::Watch(number)) = self.errand.take() {
            self.last_watch = Instant::now();
            if answer && let Some(signalled) = self.blocked.remove(&number) {
                self.replies.push((signalled.request, Err(Errno::EINTR.into())));
            }
        }
    }

    /// Grants what is ready, and gives the agent its next chore.
    pub fn advance(&mut self) {
        while self.errand != Some(Errand::Refresh) {
            match self.steps.pop_front() {
                Some(Step::Grant(request)) => self.replies.push((request, Ok(Vec::new()))),
                Some(Step::Refresh(node)) if self.agent.is_some() => {
                    self.send(Errand::Refresh, Chore::Refresh(node));
                }
                Some(step) => return self.steps.push_front(step),
                None => break,
            }
        }
        if self.unwatched.is_empty() && self.last_watch.elapsed() >= WATCH_INTERVAL {
            self.unwatched.extend(self.blocked.keys());
        }
        while self.agent.is_some()
            && let Some(number) = self.unwatched.pop()
        {
            if let Some(blocked) = self.blocked.get(&number) {
                self.send(Errand::Watch(number), Chore::Watch(blocked.thread));
            }
        }
    }

    fn send(&mut self, errand: Errand, chore: Chore) {
        let reply = [IoctlOut::default().as_slice(), &chore.to_word().to_le_bytes()].concat();
        self.replies.extend(self.agent.take().map(|agent| (agent, Ok(reply))));
        self.errand = Some(errand);
    }
}
