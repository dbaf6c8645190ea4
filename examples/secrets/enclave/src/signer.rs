//! A service over RA-TLS that answers each message with its HMAC. A real one would also check who
//! its clients are.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use nsgx_secrets::Result;
use rustls::{ServerConnection, StreamOwned};
use sha2::Sha256;

const MAX_MESSAGE: u64 = 65536;

pub fn serve(address: &str, key: &[u8]) -> Result<()> {
    let config = Arc::new(nsgx_enclave_tls::server_config(nsgx_evidence::get)?);
    let answer = |client: TcpStream| -> Result<()> {
        let mut stream = StreamOwned::new(ServerConnection::new(config.clone())?, client);
        let mut message = Vec::new();
        if Read::take(&mut stream, MAX_MESSAGE + 1).read_to_end(&mut message)? as u64 > MAX_MESSAGE
        {
            return Err(format!("a message has at most {MAX_MESSAGE} bytes").into());
        }
        let signature = Hmac::<Sha256>::new_from_slice(key)?.chain_update(message).finalize();
        writeln!(stream, "{}", hex::encode(signature.into_bytes()))?;
        stream.conn.send_close_notify();
        Ok(stream.flush()?)
    };
    let listener = TcpListener::bind(address)?;
    println!("vault-secret: listening on {address}");
    for client in listener.incoming().flatten() {
        if let Err(error) = answer(client) {
            eprintln!("vault-secret: a connection failed: {error}");
        }
    }
    Ok(())
}
