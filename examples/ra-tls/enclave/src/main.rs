//! A TLS server in an enclave. Its key never leaves the enclave, and its certificate carries
//! evidence of that. It takes a secret from each client and answers with the secret's hash.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use sha2::{Digest, Sha256};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const MAX_SECRET: usize = 65536;

fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7443".into());
    let config = Arc::new(nsgx_enclave_tls::server_config(nsgx_evidence::get)?);

    let listener = TcpListener::bind(&address)?;
    println!("ra-tls: listening on {address}");
    for client in listener.incoming().flatten() {
        match serve(client, config.clone()) {
            Ok(0) => {}
            Ok(size) => println!("ra-tls: got a secret of {size} bytes"),
            Err(error) => eprintln!("ra-tls: a connection failed: {error}"),
        }
    }
    Ok(())
}

fn serve(client: TcpStream, config: Arc<ServerConfig>) -> Result<usize> {
    let mut stream = StreamOwned::new(ServerConnection::new(config)?, client);
    let mut secret = Vec::new();
    Read::take(&mut stream, MAX_SECRET as u64 + 1).read_to_end(&mut secret)?;
    if secret.len() > MAX_SECRET {
        return Err(format!("a secret has at most {MAX_SECRET} bytes").into());
    }
    if !secret.is_empty() {
        // A real service would now use the secret, or seal it as the key vault does.
        let hash: String = Sha256::digest(&secret).iter().map(|b| format!("{b:02x}")).collect();
        writeln!(stream, "the enclave has the secret with SHA-256 {hash}")?;
        stream.conn.send_close_notify();
        stream.flush()?;
    }
    Ok(secret.len())
}
