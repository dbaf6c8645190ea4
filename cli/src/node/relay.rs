//! A pod has a loopback of its own, on which the node's quote service does not listen.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, UnixStream};

use crate::message::tell;

const SOCKET: &str = "/var/run/aesmd/nsgx.socket";

pub async fn run() -> Result<()> {
    let connect = async || {
        let connected = UnixStream::connect(SOCKET).await;
        connected
            .with_context(|| format!("cannot reach {SOCKET}; mount the node's /run/aesmd there"))
    };
    connect().await?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, nsgx_link::QUOTE_PORT)).await?;
    loop {
        let Ok((mut client, _)) = listener.accept().await else {
            // Out of descriptors, until a client leaves.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        tokio::spawn(async move {
            match connect().await {
                Ok(mut service) => {
                    let _ = client.set_nodelay(true);
                    let _ = copy_bidirectional(&mut client, &mut service).await;
                }
                Err(error) => tell(&format!("{error:#}")),
            }
        });
    }
}
