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
    /// The first message on a connection to [`crate::EXEC_PORT`].
    Exec(Box<Exec>),
    /// Pass this signal on to the program.
    Signal(i32),
    /// The terminal has a new size.
    Resize(Window),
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
    /// The program has ended. Linux killed `oom_kills` processes for lack of memory.
    Exited { status: u8, oom_kills: u64 },
    /// All that the program wrote has been sent.
    Finished { counters: BTreeMap<String, u64> },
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
    /// The driver's parameter `residents`.
    pub residents: String,
    /// The guest's ports that the host's clients may reach.
    pub published: Vec<u16>,
    /// The guest's ports that lead to the host.
    pub forwarded: Vec<u16>,
    pub input: Input,
    /// Whether stderr is the same file as stdout. Only one stream keeps the order of the two.
    pub has_one_output: bool,
    /// What the program gets for SIGTERM, if it is another signal: its name or number.
    pub stop_signal: Option<String>,
}

/// Another program in a VM that runs. What is not given is as in its [`Job`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Exec {
    pub args: Vec<OsString>,
    /// More variables.
    pub env: Vec<(OsString, OsString)>,
    pub dir: Option<OsString>,
    /// The caller's folder on the host. Without `dir` it is used, if the guest has it.
    pub here: Option<OsString>,
    pub user: Option<(u32, u32)>,
    pub input: Input,
    pub has_one_output: bool,
}

/// The program's stdin.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Input {
    Pipe,
    /// Stdout is that terminal too.
    Terminal(Window),
    /// It is not open for reading, as under `nohup`.
    Unreadable,
}

/// A terminal's size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}
