//! The TLS stream under `nsgx.Connection`.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use nsgx_attestation::tls::EnclaveVerifier;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rustls::{ClientConnection, StreamOwned};

use crate::verdict::{Verdict, raise};
use crate::{Policy, Verifier};

type Tls = StreamOwned<ClientConnection, TcpStream>;

/// The most that one TLS record has.
const RECORD: usize = 16 << 10;

#[pyclass(module = "nsgx")]
pub struct Stream(Tls);

#[pyfunction]
pub(crate) fn connect(
    py: Python,
    peer: &str,
    verifier: &Verifier,
    policy: &Policy,
    timeout: f64,
) -> PyResult<(Stream, Verdict)> {
    let limit = Duration::try_from_secs_f64(timeout).ok().filter(|limit| !limit.is_zero());
    let limit = limit.ok_or_else(|| PyValueError::new_err("the timeout must be above zero"))?;
    let connect =
        || EnclaveVerifier::new(verifier.0.clone(), policy.0.clone())?.connect(peer, limit);
    let (stream, verdict) = py.detach(connect).map_err(raise)?;
    stream.sock.set_read_timeout(Some(limit))?;
    stream.sock.set_write_timeout(Some(limit))?;
    stream.sock.set_nodelay(true)?;
    Ok((Stream(stream), Verdict(verdict)))
}

#[pymethods]
impl Stream {
    fn read<'py>(&mut self, py: Python<'py>, size: usize) -> PyResult<Bound<'py, PyBytes>> {
        let mut buffer = vec![0; size.min(RECORD)];
        let size = self.wait(py, |stream| stream.read(&mut buffer))?;
        Ok(PyBytes::new(py, &buffer[..size]))
    }

    fn write(&mut self, py: Python, data: &[u8]) -> PyResult<()> {
        for record in data.chunks(RECORD) {
            self.0.conn.writer().write_all(record)?;
            while self.0.conn.wants_write() {
                self.wait(py, |stream| stream.conn.write_tls(&mut stream.sock))?;
            }
        }
        Ok(())
    }
}

impl Stream {
    /// Lets other threads and signal handlers run meanwhile.
    fn wait(
        &mut self,
        py: Python,
        mut work: impl FnMut(&mut Tls) -> io::Result<usize> + Send,
    ) -> PyResult<usize> {
        loop {
            match py.detach(|| work(&mut self.0)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => py.check_signals()?,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    Err(io::Error::from(ErrorKind::TimedOut))?
                }
                result => return Ok(result?),
            }
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.0.conn.send_close_notify();
        // A peer that has hung up or stalled is not waited for.
        let _ = self
            .0
            .sock
            .set_nonblocking(true)
            .and_then(|()| self.0.conn.write_tls(&mut self.0.sock));
    }
}
