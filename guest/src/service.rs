//! Starts the quote services: for `nsgx run`, or alone in a guest that has an init of its own.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};

use anyhow::{Context, Result, bail};
use socket2::Socket;

use crate::server::{self, Protocol, Running};
use crate::{aesm, quote};

pub const FOLDER: &str = "/run/aesmd";
/// The same, as Intel's clients name it.
pub const INTELS_FOLDER: &str = "/var/run/aesmd";

pub fn run() -> Result<()> {
    fs::metadata("/dev/nsgx").context("there is no /dev/nsgx; load the nsgx driver")?;
    let running = start()?;
    if let Some(systemd) = std::env::var_os("NOTIFY_SOCKET") {
        UnixDatagram::unbound()?.send_to(b"READY=1", systemd).context("cannot notify systemd")?;
    }
    Ok(running.wait()?)
}

/// Call this in the program's root.
pub fn start() -> Result<Running> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, nsgx_link::QUOTE_PORT));
    let port = Socket::from(port.context("cannot listen on the quote service's port")?);
    // The longest backlog that Linux allows.
    port.listen(i32::MAX)?;
    fs::create_dir_all(FOLDER)?;
    let listeners: [(Socket, Protocol); 3] = [
        (port, quote::reply),
        (listen(aesm::SOCKET)?, aesm::reply),
        (listen(quote::SOCKET)?, quote::reply),
    ];
    Ok(server::start(listeners.into())?)
}

fn listen(path: &str) -> Result<Socket> {
    match UnixStream::connect(path) {
        Ok(_) => bail!("another AESM service has {path}; stop it"),
        // The last one left it behind.
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)?,
        Err(_) => {}
    }
    let listener = UnixListener::bind(path).with_context(|| format!("cannot listen on {path}"))?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener.into())
}
