//! The quote services alone, for a guest that has an init of its own.

use std::io::ErrorKind;
use std::os::unix::net::{UnixDatagram, UnixStream};

use anyhow::{Context, Result, bail};

use crate::{aesm, quote, server};

pub const COMMAND: &str = "serve-quotes";

pub fn run() -> Result<()> {
    std::fs::metadata("/dev/nsgx").context("there is no /dev/nsgx; load the nsgx driver")?;
    let quotes = quote::listen().context("cannot listen on the quote service's port")?;
    match UnixStream::connect(aesm::socket()) {
        Ok(_) => bail!("another AESM service has {}; stop it", aesm::socket().display()),
        // The last one left it behind.
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            std::fs::remove_file(aesm::socket())?;
        }
        Err(_) => {}
    }
    let aesm = aesm::listen().context("cannot start the AESM service")?;
    let running = server::start(vec![quotes, aesm])?;
    if let Some(systemd) = std::env::var_os("NOTIFY_SOCKET") {
        UnixDatagram::unbound()?.send_to(b"READY=1", systemd).context("cannot notify systemd")?;
    }
    Ok(running.wait()?)
}
