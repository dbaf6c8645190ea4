//! A key vault: an ordinary Rust program for `x86_64-fortanix-unknown-sgx`. It proves what it is
//! to its clients, and seals their secrets so that only this enclave on this chip can open them.

pub mod sealing;

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::thread;

use vault_channel::{
    CHALLENGE, Channel, Keypair, Result, SEAL, UNSEAL, encode_answer, write_frame,
};

/// Each needs a thread of the enclave: see `--threads` of `ftxsgx-elf2sgxs`.
const WORKERS: usize = 2;

/// Hands each client to `serve`, with the first byte that it sent.
pub fn listen(
    address: &str,
    serve: impl Fn(u8, TcpStream, &Keypair) -> Result<()> + Sync,
) -> Result<()> {
    let keys = vault_channel::generate_keypair()?;
    let listener = TcpListener::bind(address)?;
    println!("key vault: listening on {address}");
    thread::scope(|scope| {
        for _ in 0..WORKERS {
            scope.spawn(|| {
                for mut client in listener.incoming().flatten() {
                    let mut request = [0];
                    let read = client.read_exact(&mut request).map_err(Into::into);
                    if let Err(error) = read.and_then(|()| serve(request[0], client, &keys)) {
                        eprintln!("key vault: a request failed: {error}");
                    }
                }
            });
        }
    });
    Ok(())
}

pub fn serve(request: u8, mut client: TcpStream, keys: &Keypair) -> Result<()> {
    match request {
        CHALLENGE => {
            let mut report_data = [0; 64];
            client.read_exact(&mut report_data[..32])?;
            report_data[32..].copy_from_slice(&keys.public);
            let answer =
                nsgx_evidence::get(&report_data).map(|bytes| [&keys.public[..], &bytes].concat());
            write_frame(&mut client, &encode_answer(answer))
        }
        SEAL | UNSEAL => {
            let mut channel = Channel::accept(client, request, &keys.private)?;
            let (passphrase, data) = (channel.receive()?, channel.receive()?);
            let operation = if request == SEAL { sealing::seal } else { sealing::unseal };
            channel.send(&encode_answer(operation(&passphrase, &data)))
        }
        other => Err(format!("there is no request {other}").into()),
    }
}
