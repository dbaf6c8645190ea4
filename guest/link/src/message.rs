//! The messages, apart from those that carry streams.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::View;

/// What the host tells the agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToGuest {
    /// The first message.
    Start(Box<Job>),
    /// Pass this signal on to the program.
    Signal(i32),
    /// The terminal has a new size.
    Resize(Window),
    /// Join a stream, in both directions, to a TCP port of the guest.
    Connect { stream: u32, port: u16 },
    /// The answer to [`ToHost::Finished`].
    PowerOff,
}

/// What the agent tells the host.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToHost {
    /// A sentence for the user. The job goes on.
    Warning(String),
    /// The program runs, and the agent takes its input, signals and connections.
    Started,
    /// The answer to [`ToGuest::Signal`].
    Signalled,
    /// The program has ended, and the host has acknowledged all its output.
    Finished { status: u8, counters: BTreeMap<String, u64> },
    /// The program could not be started.
    Failed { status: u8, cause: String },
}

/// A program and its surroundings.
#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    /// The file to execute.
    pub program: OsString,
    /// Its arguments, from `argv[0]` on.
    pub args: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub view: View,
    /// Whether the VM has a network card.
    pub net: bool,
    pub terminal: Option<Terminal>,
}

/// The program's stdin and stdout are a terminal.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Terminal {
    pub window: Window,
    /// Whether its stderr is that terminal too.
    pub stderr: bool,
}

/// A terminal's size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}
