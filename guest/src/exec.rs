//! Runs further programs for `nsgx exec`, each with a link and a thread of its own.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::Shutdown;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, killpg};
use nsgx_link::view::Kind;
use nsgx_link::{Exec, Job, Relay, STATUS_FAILED, Side, Target, ToGuest, ToHost};
use socket2::Socket;

use crate::program::{self, Program, Spec, User};
use crate::system;

/// When the VM ends, how long their callers have to take the rest of their output.
const LAST_WORDS: Duration = Duration::from_secs(5);

pub struct Execs {
    first: Spec,
    /// The folders that have the same path on the host.
    shared: Vec<PathBuf>,
    links: Mutex<Vec<Arc<Socket>>>,
    has_fewer: Condvar,
}

impl Execs {
    pub fn accept(job: &Job, relay: &mut Relay) -> Arc<Self> {
        let shared = job.view.mounts.iter().filter(|mount| matches!(mount.kind, Kind::Host { .. }));
        let execs = Arc::new(Self {
            first: Spec::of(job),
            shared: shared.map(|mount| mount.path.clone().into()).collect(),
            links: Mutex::default(),
            has_fewer: Condvar::new(),
        });
        let taker = execs.clone();
        relay.add_target(nsgx_link::EXEC_PORT, Target::inside(move |link| taker.take(link)));
        execs
    }

    /// Call this once all processes have ended.
    pub fn finish(&self) {
        let links = self.links.lock().unwrap_or_else(PoisonError::into_inner);
        let waited =
            self.has_fewer.wait_timeout_while(links, LAST_WORDS, |links| !links.is_empty());
        for link in waited.unwrap_or_else(PoisonError::into_inner).0.iter() {
            let _ = link.shutdown(Shutdown::Both);
        }
    }

    fn take(self: &Arc<Self>, link: Socket) {
        let (execs, link) = (self.clone(), Arc::new(link));
        // Without a thread the link closes, and its caller says so.
        let _ = thread::Builder::new().spawn(move || {
            let links = || execs.links.lock().unwrap_or_else(PoisonError::into_inner);
            links().push(link.clone());
            // It fails if the caller has gone.
            let _ = execs.serve(&link);
            links().retain(|other| !Arc::ptr_eq(other, &link));
            execs.has_fewer.notify_all();
        });
    }

    fn serve(&self, mut socket: &Socket) -> Result<()> {
        socket.write_all(&nsgx_link::GREETING)?;
        let (mut relay, link) = Relay::new(Side::Guest, socket.try_clone()?.into(), 0)?;
        let ToGuest::Exec(exec) = relay.receive()? else { bail!("the caller sent no program") };
        let oom_kills = system::oom_kills();
        let (program, status) =
            match self.spec(*exec).and_then(|it| Program::start(&it, &mut relay)) {
                Ok(started) => started,
                Err(error) => return program::refuse(&error, &mut relay, &link),
            };
        link.send(ToHost::Started);
        let reporter = link.clone();
        let waiter = thread::Builder::new().spawn(move || {
            let status = status.recv().unwrap_or(STATUS_FAILED);
            // Shared mappings of host files may still be dirty.
            nix::unistd::sync();
            reporter.send(ToHost::Exited { status, oom_kills: system::oom_kills() - oom_kills });
            reporter.send_last(ToHost::Finished { counters: BTreeMap::new() });
        });
        if (waiter.is_err() || program.attend(&mut relay, &link).is_err()) && !relay.has_said_all()
        {
            killpg(program.pid, Signal::SIGKILL)?;
        }
        Ok(())
    }

    fn spec(&self, exec: Exec) -> Result<Spec> {
        let is_shared = |here: &_| self.shared.iter().any(|top| Path::new(here).starts_with(top));
        let dir = Path::new(&self.first.dir);
        let dir = exec.dir.or(exec.here.filter(is_shared)).map_or(dir.into(), |to| dir.join(to));
        let user = exec.user.map(|(uid, gid)| User { uid, gid, groups: Vec::new() });
        Ok(Spec {
            program: exec.args.first().context("there is no program")?.clone(),
            args: exec.args,
            env: [self.first.env.clone(), exec.env].concat(),
            dir: dir.into(),
            user: user.unwrap_or_else(|| self.first.user.clone()),
            input: exec.input,
            has_one_output: exec.has_one_output,
            stop_signal: Signal::SIGTERM,
        })
    }
}
