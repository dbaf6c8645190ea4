//! A key vault: an ordinary Rust program for `x86_64-fortanix-unknown-sgx`. It proves what it is
//! to its clients, and seals their secrets so that only this enclave on this chip can open them.

mod sealing;

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::thread;

use vault_channel::{
    CHALLENGE, Channel, Keypair, Result, SEAL, UNSEAL, encode_answer, write_frame,
};

/// Each needs a thread of the enclave: see `--threads` of `ftxsgx-elf2sgxs`.
const WORKERS: usize = 2;

fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7000".into());
    let keys = vault_channel::generate_keypair()?;
    let listener = TcpListener::bind(&address)?;
    println!("key vault: listening on {address}");
    thread::scope(|scope| {
        for _ in 0..WORKERS {
            scope.spawn(|| {
                for client in listener.incoming().flatten() {
                    if let Err(error) = serve(client, &keys) {
                        eprintln!("key vault: a request failed: {error}");
                    }
                }
            });
        }
    });
    Ok(())
}

fn serve(mut client: TcpStream, keys: &Keypair) -> Result<()> {
    let mut request = [0];
    client.read_exact(&mut request)?;
    match request[0] {
        CHALLENGE => {
            let mut report_data = [0; 64];
            client.read_exact(&mut report_data[..32])?;
            report_data[32..].copy_from_slice(&keys.public);
            let answer =
                nsgx_evidence::get(&report_data).map(|bytes| [&keys.public[..], &bytes].concat());
            write_frame(&mut client, &encode_answer(answer))
        }
        request @ (SEAL | UNSEAL) => {
            let mut channel = Channel::accept(client, request, &keys.private)?;
            let (passphrase, data) = (channel.receive()?, channel.receive()?);
            let operation = if request == SEAL { sealing::seal } else { sealing::unseal };
            channel.send(&encode_answer(operation(&passphrase, &data)))
        }
        other => Err(format!("there is no request {other}").into()),
    }
}
