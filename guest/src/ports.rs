//! Published and forwarded ports. Connections travel over the link, so they need no network card.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use nsgx_link::{Job, Relay, Target};

/// How long a program that keeps running has to start listening before early clients are reset.
const START_TIME: Duration = Duration::from_secs(600);

pub fn open(job: &Job, relay: &mut Relay) -> Result<()> {
    let mut ips = vec![IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
    for &port in &job.forwarded {
        for &ip in &ips {
            let address = SocketAddr::new(ip, port);
            (nsgx_link::listen(address).and_then(|listener| relay.add_listener(listener, port)))
                .with_context(|| format!("cannot listen on {address} in the guest"))?;
        }
    }
    ips.extend(job.net.then_some(IpAddr::from(crate::system::ADDRESS)));
    for &port in &job.published {
        let addresses = ips.iter().map(|&ip| SocketAddr::new(ip, port)).collect();
        relay.add_target(port, Target::starting(addresses, START_TIME));
    }
    Ok(())
}
