//! A key server and a TLS server, each on a port of loopback that it has bound itself.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustls::crypto::aws_lc_rs::sign::any_ecdsa_type;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::WantsServerCert;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ConfigBuilder, ServerConfig, ServerConnection, StreamOwned, WantsVerifier};

use super::forge::Key;

pub enum Reply {
    File(Vec<u8>),
    /// A status, and any header lines after it.
    Status(&'static str),
    /// Nothing, until the client hangs up.
    Silence,
}

pub const NOT_FOUND: Reply = Reply::Status("404 Not Found");

pub struct MockKds {
    pub url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl MockKds {
    /// `answer` gets each request's path and query.
    pub fn start(mut answer: impl FnMut(&str) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let log = requests.clone();
        let mut serve = move |mut client: TcpStream| -> io::Result<()> {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default();
            log.lock().unwrap().push(path.into());
            let (status, body) = match answer(path) {
                Reply::File(body) => ("200 OK", body),
                Reply::Status(status) => (status, Vec::new()),
                Reply::Silence => return client.read(&mut [0]).map(drop),
            };
            let size = body.len();
            let head =
                format!("HTTP/1.1 {status}\r\nContent-Length: {size}\r\nConnection: close\r\n\r\n");
            client.write_all(&[head.as_bytes(), &body].concat())
        };
        // A client may hang up on an answer that it does not like.
        thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(serve(client))));
        Self { url, requests }
    }

    /// Serves a leaf at any VCEK's path, its authorities, and a list if there is one.
    pub fn serving(chain: [Vec<u8>; 3], list: Option<Vec<u8>>) -> Self {
        Self::start(move |path| files(path, &chain, list.as_deref()))
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

/// What AMD's server would answer.
pub fn files(path: &str, [leaf, authorities @ ..]: &[Vec<u8>; 3], list: Option<&[u8]>) -> Reply {
    if path.ends_with("/cert_chain") {
        Reply::File(
            authorities.each_ref().map(|der| super::pem("CERTIFICATE", der)).concat().into(),
        )
    } else if path.ends_with("/crl") {
        list.map_or(NOT_FOUND, |list| Reply::File(list.into()))
    } else {
        Reply::File(leaf.clone())
    }
}

/// Shows `certificate` and signs with `key`, whether or not they belong together.
pub fn credentials(certificate: Vec<u8>, key: &Key) -> Arc<SingleCertAndKey> {
    let key = any_ecdsa_type(&PrivatePkcs8KeyDer::from(key.pkcs8.clone()).into()).unwrap();
    Arc::new(CertifiedKey::new(vec![certificate.into()], key).into())
}

pub fn server_builder() -> ConfigBuilder<ServerConfig, WantsVerifier> {
    let builder =
        ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    builder.with_safe_default_protocol_versions().unwrap()
}

pub fn any_client() -> ConfigBuilder<ServerConfig, WantsServerCert> {
    server_builder().with_no_client_auth()
}

/// Takes one connection. The thread's result is all that the client sent.
pub fn tls_server(config: ServerConfig) -> (SocketAddr, JoinHandle<io::Result<Vec<u8>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let thread = thread::spawn(move || {
        let connection = ServerConnection::new(config.into()).unwrap();
        let mut received = Vec::new();
        StreamOwned::new(connection, listener.accept()?.0).read_to_end(&mut received)?;
        Ok(received)
    });
    (address, thread)
}
