//! Connections for ureq. Its own resolve names first, which Fortanix's enclaves leave to their runner.

use std::fmt::Debug;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use ureq::Error;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport,
};

/// For each read. The guest can stall an enclave anyway.
const PATIENCE: Duration = Duration::from_secs(120);
const BUFFER_SIZE: usize = 64 << 10;

#[derive(Clone, Debug)]
pub struct Route {
    pub address: String,
    pub tls: Option<Arc<ClientConfig>>,
}

impl Resolver for Route {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        Ok(self.empty())
    }
}

impl Connector for Route {
    type Out = Connection;

    fn connect(
        &self,
        details: &ConnectionDetails,
        _: Option<()>,
    ) -> Result<Option<Connection>, Error> {
        let socket = TcpStream::connect(&self.address)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_nodelay(true)?;
        let stream: Box<dyn Stream> = match &self.tls {
            Some(config) => {
                let host = details.uri.host().unwrap_or_default().trim_matches(['[', ']']);
                let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
                let client =
                    ClientConnection::new(config.clone(), name).map_err(io::Error::other)?;
                Box::new(StreamOwned::new(client, socket))
            }
            None => Box::new(socket),
        };
        let buffers = LazyBuffers::new(BUFFER_SIZE, BUFFER_SIZE);
        Ok(Some(Connection { stream, buffers, is_tls: self.tls.is_some() }))
    }
}

trait Stream: Read + Write + Debug + Send + Sync {}

impl<T: Read + Write + Debug + Send + Sync> Stream for T {}

#[derive(Debug)]
pub struct Connection {
    stream: Box<dyn Stream>,
    buffers: LazyBuffers,
    is_tls: bool,
}

impl Transport for Connection {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, size: usize, _: NextTimeout) -> Result<(), Error> {
        self.stream.write_all(&self.buffers.output()[..size])?;
        Ok(self.stream.flush()?)
    }

    fn await_input(&mut self, _: NextTimeout) -> Result<bool, Error> {
        let size = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(size);
        Ok(size > 0)
    }

    /// None is used twice.
    fn is_open(&mut self) -> bool {
        false
    }

    fn is_tls(&self) -> bool {
        self.is_tls
    }
}
