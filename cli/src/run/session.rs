//! Follows a run from its boot to its end. Threads do all that may block and report to one loop,
//! so a signal or a timeout always gets through.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use nsgx_link::{Input, STATUS_FAILED, ToGuest, ToHost};

use super::agent::{Agent, Work};
use super::{tell, terminal};
use crate::named::KILL_PROGRAM;

/// Without a timeout of the user's, how long the VM may take to boot.
const BOOT_TIME: Duration = Duration::from_secs(600);
/// How long a guest may ignore a signal or a timeout before it is taken to have hung.
const ANSWER_TIME: Duration = Duration::from_secs(10);
/// After a signal to stop, how long readers may take nothing before the rest is given up.
const STALL_TIME: Duration = Duration::from_secs(10);
/// The same for clients after the program's own end. Linux gives a closed socket about as long.
const CLIENT_TIME: Duration = Duration::from_secs(300);
/// `timeout` and some supervisors send one signal twice.
const REPEAT_TIME: Duration = Duration::from_secs(1);
/// How often the times above are checked.
const TICK: Duration = Duration::from_millis(250);

pub type Counters = BTreeMap<String, u64>;

pub enum End {
    /// The exit status says it all.
    Status(u8),
    TimedOut {
        booted: bool,
    },
    Failed {
        status: u8,
        cause: String,
    },
    /// The VM ended by itself.
    Lost,
}

impl End {
    pub fn failed(cause: String) -> Self {
        Self::Failed { status: STATUS_FAILED, cause }
    }

    fn signalled(signal: Signal) -> Self {
        Self::Status(128 + signal as u8)
    }
}

pub enum Event {
    Signal(Signal),
    Guest(ToHost),
    /// The link has broken, and the guest will say no more.
    Broken(End),
    /// All that the guest sent has been passed on.
    Delivered,
    InputFailed(std::io::Error),
    OutputFailed(std::io::Error),
}

pub struct Session {
    sender: mpsc::SyncSender<Event>,
    events: mpsc::Receiver<Event>,
    signals: SigSet,
}

impl Session {
    /// Takes over the signals. Call it before starting any thread.
    pub fn new() -> Result<Self> {
        use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTTIN, SIGUSR1, SIGUSR2, SIGWINCH};
        let mut signals =
            SigSet::from_iter([SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH, KILL_PROGRAM]);
        if !is_ignored(SIGHUP) {
            signals.add(SIGHUP);
        }
        // With SIGTTIN blocked, reading the terminal in the background does not stop the job.
        (signals | SIGTTIN).thread_block()?;
        let (sender, events) = mpsc::sync_channel(16);
        Ok(Self { sender, events, signals })
    }

    /// The signals that were taken over, for a VM that has no agent.
    pub fn into_signals(self) -> SigSet {
        self.signals
    }

    /// Runs the job. If the guest saw it to its end, also returns the driver's counters, and the
    /// guest is powering off.
    pub fn run(
        self,
        agent: UnixStream,
        work: Work,
        deadline: Option<Instant>,
    ) -> Result<(End, Option<Counters>)> {
        let (sender, signals) = (self.sender.clone(), self.signals);
        thread::spawn(move || {
            while signals.wait().is_ok_and(|signal| sender.send(Event::Signal(signal)).is_ok()) {}
        });
        let has_terminal = matches!(work.input, Input::Terminal(_));
        let now = Instant::now();
        let mut run = Run {
            agent: Agent::connect(agent, work, self.sender)?,
            has_terminal,
            raw: None,
            deadline,
            phase: Phase::Booting(now),
            verdict: None,
            ultimatum: None,
            stop: None,
            progress: (0, now),
            oom_kills: 0,
            counters: None,
        };
        loop {
            let event = self.events.recv_timeout(TICK).ok();
            if let Some(end) = event.and_then(|event| run.handle(event)).or_else(|| run.check()) {
                run.explain_memory();
                return Ok((run.verdict.unwrap_or(end), run.counters));
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Booting(Instant),
    Running,
    /// The program has ended with this status, and its output is on its way.
    Draining(u8),
}

struct Run {
    agent: Agent,
    has_terminal: bool,
    raw: Option<terminal::Raw>,
    deadline: Option<Instant>,
    phase: Phase,
    /// How the run ends, whatever the program's status.
    verdict: Option<End>,
    /// How it ends if the guest does not answer by then.
    ultimatum: Option<(Instant, End)>,
    /// The signal that asked for the run's end, and when.
    stop: Option<(Signal, Instant)>,
    /// How much had been passed on when that last changed.
    progress: (u64, Instant),
    oom_kills: u64,
    counters: Option<Counters>,
}

impl Run {
    fn handle(&mut self, event: Event) -> Option<End> {
        match event {
            Event::Signal(signal) => return self.signal(signal),
            Event::Guest(ToHost::Signalled) if self.verdict.is_none() => self.ultimatum = None,
            Event::Guest(ToHost::Signalled) => {}
            Event::Guest(ToHost::Warning(sentence)) => tell(&format!("warning: {sentence}")),
            Event::Guest(ToHost::Started) => {
                if let Phase::Booting(_) = self.phase {
                    self.phase = Phase::Running;
                    self.raw = self.has_terminal.then(terminal::Raw::enter).flatten();
                    self.agent.begin();
                }
            }
            Event::Guest(ToHost::Exited { status, oom_kills }) => {
                self.drain(status);
                self.oom_kills = oom_kills;
            }
            Event::Guest(ToHost::Finished { counters }) => {
                self.counters = Some(counters);
                self.ultimatum.take_if(|_| self.verdict.is_none());
            }
            Event::Guest(ToHost::Failed { status, cause }) => {
                self.counters = Some(Counters::new());
                return Some(End::Failed { status, cause });
            }
            Event::Broken(end) => {
                self.verdict.get_or_insert(end);
                self.drain(STATUS_FAILED);
            }
            Event::Delivered => {
                return Some(match self.phase {
                    Phase::Draining(status) => End::Status(status),
                    _ => End::Lost,
                });
            }
            Event::InputFailed(error) => {
                self.kill(End::failed(format!("cannot read stdin: {error}")));
            }
            Event::OutputFailed(error) => {
                let cause = format!("cannot write the program's output: {error}");
                return Some(End::failed(cause));
            }
        }
        None
    }

    fn signal(&mut self, signal: Signal) -> Option<End> {
        let now = Instant::now();
        match (signal, self.phase) {
            (Signal::SIGWINCH, Phase::Running) if self.has_terminal => {
                self.agent.link.send(ToGuest::Resize(terminal::window()));
            }
            (Signal::SIGWINCH, _) => {}
            (_, Phase::Booting(_)) => return Some(End::signalled(signal)),
            (KILL_PROGRAM, Phase::Running) => self.kill(End::signalled(Signal::SIGKILL)),
            (KILL_PROGRAM, Phase::Draining(_)) => return Some(Self::give_up(Signal::SIGTERM)),
            (_, Phase::Running) => {
                self.agent.link.send(ToGuest::Signal(signal as i32));
                self.ultimatum.get_or_insert((now + ANSWER_TIME, End::signalled(signal)));
            }
            (Signal::SIGUSR1 | Signal::SIGUSR2, Phase::Draining(_)) => {}
            // The user will not wait even for a reader that reads.
            (_, Phase::Draining(_)) if self.stop.is_some_and(|(_, at)| now > at + REPEAT_TIME) => {
                return Some(Self::give_up(signal));
            }
            (_, Phase::Draining(_)) => {}
        }
        if matches!(signal, Signal::SIGTERM | Signal::SIGINT | Signal::SIGQUIT | Signal::SIGHUP)
            && !matches!(self.stop, Some((Signal::SIGTERM, _)))
        {
            self.stop = Some((signal, now));
        }
        None
    }

    fn drain(&mut self, status: u8) {
        self.phase = Phase::Draining(status);
        self.progress.1 = Instant::now();
        // To some programs, the other signals only mean to reload or to cancel a line.
        self.stop.take_if(|(signal, at)| *signal != Signal::SIGTERM && at.elapsed() > STALL_TIME);
    }

    /// Ends the program. The guest gets a moment to hand over its output, files and counters.
    fn kill(&mut self, verdict: End) {
        self.verdict.get_or_insert(verdict);
        self.ultimatum = Some((Instant::now() + ANSWER_TIME, End::Lost));
        self.agent.link.send(ToGuest::Signal(Signal::SIGKILL as i32));
    }

    /// Ends the run if one of its times is up.
    fn check(&mut self) -> Option<End> {
        let now = Instant::now();
        if let Some((_, end)) = self.ultimatum.take_if(|(at, _)| now >= *at) {
            return Some(end);
        }
        if let Phase::Booting(since) = self.phase {
            return match self.deadline {
                Some(deadline) => (now >= deadline).then_some(End::TimedOut { booted: false }),
                None => (now >= since + BOOT_TIME).then(|| {
                    End::failed(format!("the VM did not boot in {} s", BOOT_TIME.as_secs()))
                }),
            };
        }
        if self.deadline.take_if(|deadline| now >= *deadline).is_some() {
            self.kill(End::TimedOut { booted: true });
        }
        self.check_readers(now)
    }

    fn check_readers(&mut self, now: Instant) -> Option<End> {
        let moved = self.agent.link.moved();
        if moved != self.progress.0 {
            self.progress = (moved, now);
        }
        let blocked = self.agent.output_blocked_since();
        match (self.phase, self.stop) {
            // A handler that writes would never get to exit.
            (Phase::Running, Some((signal @ Signal::SIGTERM, at))) => {
                (now >= blocked?.max(at) + STALL_TIME).then(|| Self::give_up(signal))
            }
            (Phase::Draining(_), Some((signal, at))) => {
                let since = self.progress.1.max(at).max(blocked.unwrap_or(at));
                (now >= since + STALL_TIME).then(|| Self::give_up(signal))
            }
            // Stdout's reader may be a pager, and has as long as it likes.
            (Phase::Draining(_), None) if blocked.is_some() => {
                self.progress.1 = now;
                None
            }
            (Phase::Draining(status), None) if now >= self.progress.1 + CLIENT_TIME => {
                let seconds = CLIENT_TIME.as_secs();
                tell(&format!("warning: reset the connections that took nothing for {seconds} s"));
                Some(End::Status(status))
            }
            _ => None,
        }
    }

    fn explain_memory(&self) {
        let victims = match self.oom_kills {
            0 => return,
            1 => "a process".into(),
            count => format!("{count} processes"),
        };
        tell(&format!("the guest ran out of memory, and Linux killed {victims}; raise --memory"));
    }

    fn give_up(signal: Signal) -> End {
        let cause = format!("{signal} ended the run before all the program's output was read");
        End::Failed { status: 128 + signal as u8, cause }
    }
}

/// Whether our parent, such as `nohup`, has set the signal to be ignored.
fn is_ignored(signal: Signal) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal as i32 - 1) & 1 == 1)
}
