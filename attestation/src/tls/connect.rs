//! A client's connection to an enclave, over TCP.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::pki_types::ServerName;
use rustls::{ClientConnection, StreamOwned};

use super::{EnclaveVerifier, refusal};
use crate::Verdict;
use crate::error::{Error, Result, escaped, unreadable};

impl EnclaveVerifier {
    /// Connects to `peer`, which is `HOST:PORT`, and finishes the handshake. `limit` holds for
    /// connecting, and again for all that is read meanwhile.
    pub fn connect(
        self: &Arc<Self>,
        peer: &str,
        limit: Duration,
    ) -> Result<(StreamOwned<ClientConnection, TcpStream>, Verdict)> {
        let host = peer.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
        let name =
            host.and_then(|(host, _)| ServerName::try_from(host.trim_matches(['[', ']'])).ok());
        let name =
            name.ok_or_else(|| unreadable!("found '{}', wanted HOST:PORT", escaped(peer)))?;
        let failed = |error: io::Error| match (refusal(&error), error.kind()) {
            (Some(refusal), _) => refusal.clone(),
            (_, io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock) => {
                Error::Unavailable(format!("{peer} gave no certificate within {limit:?}"))
            }
            _ => Error::Unavailable(format!("no TLS 1.3 handshake with {peer}: {error}")),
        };

        let mut socket = Socket::connect(peer, limit).map_err(failed)?;
        let connection = ClientConnection::new(self.client_config().into(), name.to_owned());
        let mut connection = connection.map_err(io::Error::other).map_err(failed)?;
        while connection.is_handshaking() {
            connection.complete_io(&mut socket).map_err(failed)?;
        }
        socket.stream.set_read_timeout(None).map_err(failed)?;
        let certificate = connection.peer_certificates().and_then(<[_]>::first);
        let verdict = self.verdict(certificate.expect("a full handshake has a certificate"))?;
        Ok((StreamOwned::new(connection, socket.stream), verdict))
    }
}

/// A socket with one limit on all its waiting, so that a peer can't drip bytes for ever.
struct Socket {
    stream: TcpStream,
    left: Duration,
}

impl Socket {
    fn connect(peer: &str, limit: Duration) -> io::Result<Self> {
        let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in peer.to_socket_addrs()? {
            result = result.or_else(|_: io::Error| TcpStream::connect_timeout(&address, limit));
        }
        Ok(Self { stream: result?, left: limit })
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.stream.set_read_timeout(Some(self.left))?;
        let start = Instant::now();
        let result = self.stream.read(buffer);
        self.left = self.left.saturating_sub(start.elapsed());
        result
    }
}

/// A handshake's few bytes fit in the kernel's buffer, so writing never waits.
impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
