//! `nsgx node`: what runs in containers on a Kubernetes node. `docs/kubernetes.md` is its manual.

mod agent;
mod api;
mod cgroups;
mod metrics;
mod pods;
mod relay;

use std::net::SocketAddr;
use std::process::ExitCode;

use crate::message::tell;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Announce the node's EPC, hold its pods to their limits, and serve metrics
    Agent {
        /// The node's name in the cluster
        #[arg(long, env = "NODE_NAME")]
        node: String,
        /// Where Prometheus finds /metrics
        #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:9439")]
        listen: SocketAddr,
    },
    /// Bring the node's quote service to a pod's 127.0.0.1:7439, for enclaves that have only TCP
    Relay,
}

pub fn main(command: Command) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(Into::into).and_then(|runtime| {
        runtime.block_on(async {
            // As a container's first process, it would ignore this otherwise.
            let mut stop =
                tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
            let work = async {
                match command {
                    Command::Agent { node, listen } => agent::run(node, listen).await,
                    Command::Relay => relay::run().await,
                }
            };
            tokio::select! {
                result = work => result,
                _ = stop.recv() => Ok(()),
            }
        })
    });
    let Err(error) = result else { return ExitCode::SUCCESS };
    tell(&format!("{error:#}"));
    ExitCode::FAILURE
}
