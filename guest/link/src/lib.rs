//! What `nsgx run` and the guest's agent say to each other over one virtio serial port: messages,
//! and any number of byte streams. Each stream has its own window, so a stalled one holds up
//! nothing else. Both ends are built together; this is not a stable interface.

mod dial;
mod listen;
mod message;
mod relay;
mod stream;
#[cfg(test)]
mod tests;
pub mod view;
mod wire;

pub use dial::Target;
pub use listen::listen;
pub use message::{Exec, Input, Job, ToGuest, ToHost, Window};
pub use relay::{Link, Relay, Side};
use view::View;

/// The agent's first bytes. Change them when a message changes.
pub const GREETING: [u8; 8] = *b"nsgx-s03";
/// The name of the virtio serial port.
pub const PORT_NAME: &str = "nsgx.agent";
/// The tag of the virtio-fs device, whose root is what the guest may see of the host's.
pub const FILES_TAG: &str = "nsgx";
/// The tag of the device that has an OCI image's files.
pub const IMAGE_TAG: &str = "nsgx-image";
/// No TCP port. Each connection to it is a link of its own, for one [`Exec`].
pub const EXEC_PORT: u16 = 0;
/// Given this argument, the guest's init only waits for a signal.
pub const IDLE: &str = "idle";
/// Where the quote service listens on the guest's loopback.
pub const QUOTE_PORT: u16 = 7439;

pub const STDIN: u64 = 0;
pub const STDOUT: u64 = 1;
pub const STDERR: u64 = 2;

/// How many connections each end may have opened at once. Linux's search for a free port turns
/// slow at 14,000 connections to one address.
pub const MAX_CONNECTIONS: usize = 12_000;

/// `nsgx run`'s exit status when the failure is not the program's.
pub const STATUS_FAILED: u8 = 125;
pub const STATUS_CANNOT_EXECUTE: u8 = 126;
pub const STATUS_NOT_FOUND: u8 = 127;
