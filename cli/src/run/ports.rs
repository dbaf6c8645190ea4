//! Published and forwarded ports. Connections travel over the agent's link, so they need no
//! network card, and start and end on the guest's loopback.

use std::io;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use anyhow::{Result, anyhow, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nsgx_link::{EXEC_PORT, MAX_CONNECTIONS, QUOTE_PORT, Relay, Target};

use super::args::{Args, Forward, Publish};

#[derive(Default)]
pub struct Ports {
    listeners: Vec<(OwnedFd, u16)>,
    forwarded: Vec<Forward>,
    /// For each direction.
    pub max_connections: usize,
}

/// Refuses a `--forward` that could not work.
pub fn check(args: &Args) -> Result<()> {
    for (index, &Forward { guest, host }) in args.forward.iter().enumerate() {
        ensure!(
            args.disk.is_none(),
            "--forward does not go with --disk, whose guest has no agent; use `ssh -R {guest}:{host}`"
        );
        let owners = [
            (guest == QUOTE_PORT, "the quote service"),
            (args.forward[..index].iter().any(|other| other.guest == guest), "another --forward"),
            (args.publish.iter().any(|other| other.guest == guest), "--publish"),
        ];
        for (has_it, owner) in owners {
            ensure!(!has_it, "{owner} has the guest's port {guest}; give --forward another");
        }
    }
    Ok(())
}

/// Listens on the host's ports. Each comes with the guest's.
pub fn bind(published: &[Publish]) -> Result<Vec<(TcpListener, u16)>> {
    let bind = |&Publish { host, guest }| match nsgx_link::listen(host) {
        Ok(listener) => Ok((listener, guest)),
        Err(error) => Err(anyhow!(
            "cannot listen on {host}: {error}; free that port, or give --publish another"
        )),
    };
    published.iter().map(bind).collect()
}

impl Ports {
    /// `execs` are the callers of `nsgx exec`.
    pub fn open(args: &Args, execs: Option<UnixListener>) -> Result<Self> {
        let (_, limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, limit, limit)?;
        // A crowd of clients must leave descriptors for the guest's files.
        let max_connections = MAX_CONNECTIONS.min(usize::try_from(limit / 8 * 5)?);
        let forwarded = args.forward.clone();
        let published =
            bind(&args.publish)?.into_iter().map(|(socket, port)| (socket.into(), port));
        let listeners = published.chain(execs.map(|socket| (socket.into(), EXEC_PORT))).collect();
        Ok(Self { listeners, forwarded, max_connections })
    }

    pub fn serve(self, relay: &mut Relay) -> io::Result<()> {
        for Forward { guest, host } in self.forwarded {
            relay.add_target(guest, Target::new(host));
        }
        self.listeners.into_iter().try_for_each(|(socket, port)| relay.add_listener(socket, port))
    }
}
