//! Times `nsgx serve` by its own CPU time, so that the load's share of the machine does not count.
//! It prints lines "NAME NUMBER". With `--quick` it sends 5,000 requests and not a million.

use std::error::Error;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;

use aws_lc_rs::agreement::{ECDH_P256, PrivateKey};
use nix::time::ClockId;
use nix::unistd::Pid;
use nsgx_abi::snp::certificates::{ARK, ASK, VCEK};
use nsgx_attestation_support::forge::{HARDWARE_ID, Key, Machine, identity};
use nsgx_attestation_support::guid_table;
use nsgx_token::{Bytes, Challenge, NONCE_PATH, PublicKey, Request, TOKEN_PATH};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const ISSUER: &str = "https://issuer.example";
const CHIPS: u8 = 250;
const CLIENTS: usize = 4;
const ROUNDS: usize = 10;

struct Service {
    process: Child,
    address: String,
}

impl Service {
    fn start(folder: &Path) -> Result<Self> {
        let line = "serve --policies . --keys keys --trust-root root --advisories advisories \
                    --listen 127.0.0.1:0 --nonce-lifetime 3600 --client-timeout 600 --issuer";
        let mut command = nsgx(folder)?;
        command
            .args(line.split_whitespace())
            .arg(ISSUER)
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        let mut service = Self { process: command.spawn()?, address: String::new() };
        let mut ready = String::new();
        BufReader::new(service.process.stderr.take().ok_or("it is piped")?)
            .read_line(&mut ready)?;
        service.address = ready.split(['/', ' ']).nth(5).ok_or(ready.clone())?.into();
        Ok(service)
    }

    fn cpu_seconds(&self) -> Result<f64> {
        let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(self.process.id().try_into()?))?;
        Ok(std::time::Duration::from(clock.now()?).as_secs_f64())
    }

    fn resident_kib(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let value = status.split("VmRSS:").nth(1).and_then(|rest| rest.split_whitespace().next());
        Ok(value.ok_or("no VmRSS")?.parse()?)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn nsgx(folder: &Path) -> Result<Command> {
    let mut command = Command::new(fs::canonicalize("target/release/nsgx")?);
    command.current_dir(folder);
    Ok(command)
}

fn message(path: &str, body: &str) -> Vec<u8> {
    format!("POST {path} HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n{body}", body.len())
        .into()
}

/// The body of a good answer.
fn ask(connection: &mut BufReader<TcpStream>, message: &[u8]) -> Result<Vec<u8>> {
    connection.get_mut().write_all(message)?;
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && connection.read_line(&mut head)? > 0 {}
    let size = head.split("content-length: ").nth(1).and_then(|rest| rest.lines().next());
    let mut body = vec![0; size.ok_or("no answer")?.parse()?];
    connection.read_exact(&mut body)?;
    let is_good = head.starts_with("HTTP/1.1 200");
    if is_good { Ok(body) } else { Err(String::from_utf8_lossy(&body).into()) }
}

/// A request from a VM on a chip of its own, with AMD's three certificates.
fn request(fleet: &Machine, authorities: &[Vec<u8>], chip: u8, nonce: Bytes) -> Result<Vec<u8>> {
    let key = PrivateKey::generate(&ECDH_P256)?.compute_public_key()?;
    let (policy, consumer, key) =
        ("bench".into(), "vault".into(), PublicKey(key.as_ref().try_into()?));
    let mut request = Request { policy, consumer, nonce, key, evidence: Bytes::default() };
    let machine = fleet.with(|m| {
        (m.leaf.key, m.report.chip_id) = (Key::new(), [chip; 64]);
        m.leaf.set(HARDWARE_ID, vec![chip; 64]);
        m.enclave.report_data = request.report_data(ISSUER);
    });
    let leaf = machine.leaf.signed_by(&machine.intermediate.key);
    let table = guid_table(&[(VCEK, &leaf), (ASK, &authorities[0]), (ARK, &authorities[1])]);
    request.evidence = Bytes(machine.evidence_with(&table));
    Ok(message(TOKEN_PATH, &serde_json::to_string(&request)?))
}

/// Asks for a nonce and a token, `count` times in all.
fn load(service: &Service, requests: &[Vec<u8>], count: usize) -> Result<()> {
    let client = |first: usize| -> Result<()> {
        let (mut connection, nonce) =
            (BufReader::new(TcpStream::connect(&service.address)?), message(NONCE_PATH, ""));
        let mut own = requests.iter().cycle().take(count).skip(first).step_by(CLIENTS);
        own.try_for_each(|request| {
            ask(&mut connection, &nonce).and_then(|_| ask(&mut connection, request)).map(drop)
        })
    };
    thread::scope(|scope| {
        let clients: Vec<_> =
            (0..CLIENTS).map(|first| scope.spawn(move || client(first))).collect();
        clients.into_iter().try_for_each(|client| client.join().map_err(|_| "a client panicked")?)
    })
}

fn main() -> Result<()> {
    let total = if std::env::args().any(|word| word == "--quick") { 5000 } else { 1_000_000 };
    let fleet = Machine::new().with(|m| {
        (m.root.key, m.intermediate.key) = (Key::rsa(), Key::rsa());
        m.become_cpu([0x19, 0x11, 1], 30, 91);
    });
    let ([_, authorities @ ..], folder) = (fleet.chain(), tempfile::tempdir()?);
    let folder = folder.path();
    fs::write(folder.join("root"), &authorities[1])?;
    fs::write(folder.join("advisories"), fleet.advisories(""))?;
    fs::write(folder.join("bench.toml"), format!("version = 1\n{}", identity()))?;
    nsgx(folder)?.args(["rotate-keys", "keys"]).output()?;

    // Each nonce is from one replica, and is answered to the other.
    let (replica, service) = (Service::start(folder)?, Service::start(folder)?);
    let mut connection = BufReader::new(TcpStream::connect(&replica.address)?);
    let requests = (1..=CHIPS).map(|chip| {
        let Challenge { nonce } =
            serde_json::from_slice(&ask(&mut connection, &message(NONCE_PATH, ""))?)?;
        request(&fleet, &authorities, chip, nonce)
    });
    let requests = requests.collect::<Result<Vec<_>>>()?;

    let rate = |count: usize, batch: usize| -> Result<f64> {
        let before = service.cpu_seconds()?;
        // The service ends a connection after five minutes.
        (0..count / batch).try_for_each(|_| load(&service, &requests, batch))?;
        Ok(count as f64 / (service.cpu_seconds()? - before))
    };
    println!("serve.cold.tokens_per_core_second {:.0}", rate(requests.len(), requests.len())?);
    let round = || Ok((rate(total / ROUNDS, total / ROUNDS / 2)?, service.resident_kib()?));
    let (mut rates, memory): (Vec<f64>, Vec<f64>) =
        (0..ROUNDS).map(|_| round()).collect::<Result<_>>()?;
    rates.sort_by(f64::total_cmp);
    println!("serve.tokens_per_core_second {:.0}", rates[ROUNDS / 2]);
    println!("serve.memory.kib {}", memory[ROUNDS - 1]);
    println!("serve.memory.growth {:.3}", memory[ROUNDS - 1] / memory[0]);
    Ok(())
}
