//! The network card of a guest that boots from a disk: on QEMU's own network, or on a tap device.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::args::{Args, Publish};
use super::qemu::VIRTIO;
use super::{network, ports};

pub const SSH: u16 = 22;
/// Where SSH is published if this port is free and the user names no other.
const USUAL_SSH: u16 = 2222;

pub struct Card<'a> {
    args: &'a Args,
    pub published: Vec<Publish>,
}

impl<'a> Card<'a> {
    pub fn new(args: &'a Args) -> Result<Self> {
        let Some(tap) = &args.tap else { return Ok(Self { args, published: publish(args)? }) };
        // QEMU would make it, and join it to nothing.
        ensure!(
            args.print_command || nix::net::if_::if_nametoindex(tap.as_str()).is_ok(),
            "there is no device {tap}; make it with `ip tuntap add {tap} mode tap`, and put it on a bridge"
        );
        Ok(Self { args, published: Vec::new() })
    }

    pub fn qemu_args(&self) -> Vec<String> {
        let device = format!("virtio-net-pci,netdev=net,romfile=,{VIRTIO}");
        let (backend, device) = match &self.args.tap {
            Some(tap) => (
                format!("tap,id=net,ifname={tap},script=no,downscript=no"),
                format!("{device},mac={}", address(tap)),
            ),
            None => {
                let forward =
                    |Publish { host, guest }: &Publish| format!(",hostfwd=tcp:{host}-:{guest}");
                let forwards: String = self.published.iter().map(forward).collect();
                let restrict = if self.args.net { "off" } else { "on" };
                (format!("user,id=net,restrict={restrict}{forwards}"), device)
            }
        };
        let mut args = vec!["-netdev".into(), backend];
        args.extend(self.args.net.then(network::qemu_args).into_iter().flatten());
        args.extend(["-device".into(), device]);
        args
    }
}

/// A local Ethernet address that is the same at each boot, and another for each host and device.
fn address(tap: &str) -> String {
    let host = ["/etc/machine-id", "/proc/sys/kernel/hostname"]
        .map(|it| std::fs::read(it).unwrap_or_default());
    let hash = Sha256::new().chain_update(host.concat()).chain_update(tap).finalize();
    hash[..5].iter().fold("52".into(), |text, byte| format!("{text}:{byte:02x}"))
}

/// The user's ports and SSH's, all of which are free now.
fn publish(args: &Args) -> Result<Vec<Publish>> {
    let mut published = args.publish.clone();
    for Publish { host, .. } in &published {
        ensure!(host.is_ipv4(), "with --disk, --publish takes only IPv4 addresses, not {host}");
        // Without --net, the guest is given no route to such a client.
        ensure!(args.net || host.ip().is_loopback(), "with --disk, publishing {host} needs --net");
    }
    let _taken = ports::bind(&published)?;
    if published.iter().all(|port| port.guest != SSH) {
        let choices = [USUAL_SSH, 0].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
        let listener = TcpListener::bind(&choices[..]).context("found no free port for SSH")?;
        published.push(Publish { host: listener.local_addr()?, guest: SSH });
    }
    Ok(published)
}
