//! What the key vault and its client say to each other, one request per TCP connection.
//!
//! The vault makes a key pair when it starts. It answers a challenge with evidence whose report
//! data is the client's nonce followed by the public key. Once the client has verified that, it
//! opens a Noise channel to that key, which only the enclave can read.

use std::io::{self, Read, Write};
use std::net::TcpStream;

pub use snow::Keypair;
use snow::{Builder, HandshakeState, TransportState};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The first byte of a connection. A nonce follows; the answer is the public key, then evidence.
pub const CHALLENGE: u8 = 1;
/// A channel follows, with a passphrase and a secret; the answer is the sealed secret.
pub const SEAL: u8 = 2;
/// A channel follows, with a passphrase and a sealed secret; the answer is the secret.
pub const UNSEAL: u8 = 3;
/// The same with a twin's address; the answer is the secret as the twin has sealed it. Only the
/// moving vault takes this.
pub const MOVE: u8 = 4;

/// The largest secret. Sealed and encrypted, it still fits one frame.
pub const MAX_SECRET: usize = 60_000;
const MAX_FRAME: usize = u16::MAX as usize;

fn noise() -> Result<Builder<'static>> {
    Ok(Builder::new("Noise_NK_25519_AESGCM_SHA256".parse().map_err(text)?))
}

fn text(error: snow::Error) -> String {
    format!("secure channel: {error}")
}

/// Makes the vault's key pair.
pub fn generate_keypair() -> Result<Keypair> {
    Ok(noise()?.generate_keypair().map_err(text)?)
}

pub fn write_frame(stream: &mut impl Write, bytes: &[u8]) -> Result<()> {
    let size = u16::try_from(bytes.len())?;
    Ok(stream.write_all(&[&size.to_be_bytes(), bytes].concat())?)
}

pub fn read_frame(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut size = [0; 2];
    stream.read_exact(&mut size)?;
    let mut bytes = vec![0; u16::from_be_bytes(size).into()];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// An answer is a zero and the result, or a one and the reason why there is none.
pub fn encode_answer(answer: Result<Vec<u8>>) -> Vec<u8> {
    match answer {
        Ok(result) => [&[0], &result[..]].concat(),
        Err(reason) => [&[1], reason.to_string().as_bytes()].concat(),
    }
}

pub fn decode_answer(answer: &[u8]) -> Result<Vec<u8>> {
    match answer {
        [0, result @ ..] => Ok(result.to_vec()),
        [_, reason @ ..] => Err(format!("the vault says: {}", reason.escape_ascii()).into()),
        [] => Err("the vault's answer is empty".into()),
    }
}

/// An encrypted connection whose far end, for the client, holds the vault's private key.
pub struct Channel {
    stream: TcpStream,
    state: TransportState,
}

impl Channel {
    /// The handshake covers `request`, so nobody on the way can change it.
    pub fn connect(stream: TcpStream, request: u8, public_key: &[u8]) -> Result<Self> {
        let prologue = [request];
        let state = noise()?.prologue(&prologue).and_then(|b| b.remote_public_key(public_key));
        Self::handshake(stream, state.and_then(Builder::build_initiator).map_err(text)?)
    }

    pub fn accept(stream: TcpStream, request: u8, private_key: &[u8]) -> Result<Self> {
        let prologue = [request];
        let state = noise()?.prologue(&prologue).and_then(|b| b.local_private_key(private_key));
        Self::handshake(stream, state.and_then(Builder::build_responder).map_err(text)?)
    }

    fn handshake(mut stream: TcpStream, mut state: HandshakeState) -> Result<Self> {
        let mut buffer = [0; 128];
        while !state.is_handshake_finished() {
            if state.is_my_turn() {
                let size = state.write_message(&[], &mut buffer).map_err(text)?;
                write_frame(&mut stream, &buffer[..size])?;
            } else {
                state.read_message(&read_frame(&mut stream)?, &mut buffer).map_err(text)?;
            }
        }
        Ok(Self { stream, state: state.into_transport_mode().map_err(text)? })
    }

    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let mut frame = vec![0; MAX_FRAME];
        let size = self.state.write_message(bytes, &mut frame).map_err(text)?;
        write_frame(&mut self.stream, &frame[..size])
    }

    pub fn receive(&mut self) -> Result<Vec<u8>> {
        let frame = read_frame(&mut self.stream)?;
        let mut bytes = vec![0; frame.len()];
        let size = self.state.read_message(&frame, &mut bytes).map_err(text)?;
        bytes.truncate(size);
        Ok(bytes)
    }
}
