//! The remote party of the key vault.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::ExitCode;
use std::time::Duration;

use vault_channel::{CHALLENGE, Channel, MOVE, Result, SEAL, UNSEAL, decode_answer, read_frame};

const USAGE: &str = "usage:
  vault-client ADDRESS challenge NONCE EVIDENCE   writes the file EVIDENCE and prints the vault's KEY
  vault-client ADDRESS seal KEY <secret >sealed
  vault-client ADDRESS unseal KEY <sealed >secret
  vault-client ADDRESS move KEY TWIN <sealed >moved   for the moving vault
NONCE is 32 fresh random bytes in hex. Use KEY only after this has passed:
  nsgx verify EVIDENCE --policy FILE --report-data \"$NONCE$KEY\"
A secret opens only with the $VAULT_PASSPHRASE that sealed it.";

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let result = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [address, "challenge", nonce, file] => challenge(address, nonce, file),
        [address, "seal", key] => ask(address, SEAL, key, None),
        [address, "unseal", key] => ask(address, UNSEAL, key, None),
        [address, "move", key, twin] => ask(address, MOVE, key, Some(twin)),
        _ => Err(USAGE.into()),
    };
    result.map_or_else(
        |error| {
            eprintln!("vault-client: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn connect(address: &str, request: u8) -> Result<TcpStream> {
    let mut vault =
        TcpStream::connect(address).map_err(|error| format!("cannot reach {address}: {error}"))?;
    vault.set_read_timeout(Some(Duration::from_secs(300)))?;
    vault.write_all(&[request])?;
    Ok(vault)
}

fn parse(name: &str, text: &str) -> Result<[u8; 32]> {
    Ok(hex::FromHex::from_hex(text).map_err(|_| format!("{name} must be 64 hex digits"))?)
}

fn challenge(address: &str, nonce: &str, file: &str) -> Result<()> {
    let nonce = parse("NONCE", nonce)?;
    let mut vault = connect(address, CHALLENGE)?;
    vault.write_all(&nonce)?;
    let answer = read_frame(&mut vault).map_err(|error| format!("no answer: {error}"))?;
    let answer = decode_answer(&answer)?;
    let (key, evidence) = answer.split_at_checked(32).ok_or("the vault's answer is too short")?;
    std::fs::write(file, evidence).map_err(|error| format!("cannot write {file}: {error}"))?;
    println!("{}", hex::encode(key));
    Ok(())
}

fn ask(address: &str, request: u8, key: &str, twin: Option<&str>) -> Result<()> {
    let key = parse("KEY", key)?;
    let passphrase = std::env::var("VAULT_PASSPHRASE").map_err(|_| "set VAULT_PASSPHRASE")?;
    let mut data = Vec::new();
    std::io::stdin().read_to_end(&mut data)?;
    let mut channel = Channel::connect(connect(address, request)?, request, &key)
        .map_err(|error| format!("the vault did not prove that it holds KEY ({error})"))?;
    channel.send(passphrase.as_bytes())?;
    channel.send(&data)?;
    twin.map_or(Ok(()), |twin| channel.send(twin.as_bytes()))?;
    Ok(std::io::stdout().write_all(&decode_answer(&channel.receive()?)?)?)
}
