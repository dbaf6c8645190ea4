//! Does what `nsgx run` asks for.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nsgx_link::{Job, Link, MAX_CONNECTIONS, Relay, STATUS_FAILED, Side, ToGuest, ToHost};

use crate::exec::Execs;
use crate::libraries::Libraries;
use crate::program::{self, Program, Spec};
use crate::{children, ports, root, server, service, system};

/// Returns when it is time to power off.
pub fn run() -> Result<()> {
    system::mount_kernel_filesystems()?;
    let mut port = open_port()?;
    // This waits until the host's end is connected. Before that, a read would see end of file.
    port.write_all(&nsgx_link::GREETING)?;
    let (mut relay, link) = Relay::new(Side::Guest, port.into(), MAX_CONNECTIONS)?;
    let ToGuest::Start(job) = relay.receive()? else { bail!("the host sent no job") };

    let started = prepare(&job, &link).and_then(|quotes| {
        ports::open(&job, &mut relay)?;
        Ok((quotes, Program::start(&Spec::of(&job), &mut relay)?))
    });
    let (quotes, (program, status)) = match started {
        Ok(started) => started,
        Err(error) => return program::refuse(&error, &mut relay, &link),
    };
    let execs = Execs::accept(&job, &mut relay);
    link.send(ToHost::Started);

    thread::spawn({
        let (link, pid) = (link.clone(), program.pid);
        move || {
            children::reap_until(pid);
            let status = status.try_recv().unwrap_or(STATUS_FAILED);
            // Shared mappings of host files may still be dirty.
            nix::unistd::sync();
            link.send(ToHost::Exited { status, oom_kills: system::oom_kills() });
            // Its port may be published, and an idle client must not keep the VM.
            if let Err(error) = quotes.stop() {
                eprintln!("nsgx-guest: the quote service failed: {error}");
            }
            execs.finish();
            link.send_last(ToHost::Finished { counters: system::driver_counters() });
        }
    });
    program.attend(&mut relay, &link)
}

fn prepare(job: &Job, link: &Link<ToHost>) -> Result<server::Running> {
    if let Err(error) = system::load_sgx_driver(&job.residents) {
        link.send(ToHost::Warning(format!("this VM has no SGX: {error:#}")));
    }
    if let Err(error) = system::load_modules("sev-guest") {
        eprintln!("nsgx-guest: evidence will have no certificates: {error:#}");
    }
    system::start_network(job.net).context("cannot start the guest's network")?;
    system::allow_many_connections().context("cannot raise the guest's limits")?;
    if let Err(error) = system::load_modules("tcp_diag") {
        eprintln!("nsgx-guest: the quote service can't tell its users apart: {error:#}");
    }
    let libraries = Libraries::read();
    let is_image = root::enter(job)?;
    let install = |libraries: Libraries| match is_image {
        true => libraries.install_in_image(job),
        false => libraries.install(),
    };
    if let Err(error) = libraries.and_then(install) {
        eprintln!("nsgx-guest: programs will not find the quote libraries: {error:#}");
    }
    service::start().context("cannot start the quote services")
}

/// The kernel learns of the port and its name a little after it has found the device.
fn open_port() -> Result<File> {
    for _ in 0..3000 {
        for port in fs::read_dir("/sys/class/virtio-ports")?.flatten() {
            let name = fs::read_to_string(port.path().join("name")).unwrap_or_default();
            if name.trim_end() == nsgx_link::PORT_NAME {
                let path = Path::new("/dev").join(port.file_name());
                return Ok(File::options().read(true).write(true).open(path)?);
            }
        }
        thread::sleep(Duration::from_millis(10));
    }
    bail!("found no virtio serial port named {}", nsgx_link::PORT_NAME)
}
