//! The threads that talk to the guest's agent and carry the program's streams.

use std::fs::File;
use std::io::{self, ErrorKind, PipeWriter};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::SyncSender;
use std::thread;
use std::time::Instant;

use nsgx_link::{Input, Link, Relay, STDERR, STDIN, STDOUT, Side, ToGuest, ToHost};

use super::ports::Ports;
use super::session::{End, Event};
use super::stdio::{self, Output};
use crate::named::Detached;

/// What a link is for.
pub struct Work {
    /// The first message.
    pub start: ToGuest,
    pub input: Input,
    pub ports: Ports,
    pub detached: Option<Detached>,
}

pub struct Agent {
    pub link: Link<ToGuest>,
    events: SyncSender<Event>,
    /// Stdin, until the program runs.
    input: Option<(File, PipeWriter)>,
    outputs: [Output; 2],
    detached: Option<Detached>,
}

impl Agent {
    /// Takes clients at once, and sends the job when the agent is there.
    pub fn connect(
        socket: UnixStream,
        Work { start, input: kind, ports, detached }: Work,
        events: SyncSender<Event>,
    ) -> io::Result<Self> {
        let (mut relay, link) = Relay::new(Side::Host, socket.into(), ports.max_connections)?;
        let mut input = None;
        if !matches!(kind, Input::Unreadable) {
            let (source, pipe) = io::pipe()?;
            relay.add_source(STDIN, source.into())?;
            input = Some((stdio::duplicate(io::stdin())?, pipe));
        }
        // A detached run has one output, and must not keep its caller's stderr open.
        let errors =
            if detached.is_some() { Output::new(io::stdout()) } else { Output::new(io::stderr()) };
        let outputs = [Output::new(io::stdout())?, errors?];
        let mut copiers = Vec::new();
        for (stream, output) in [STDOUT, STDERR].into_iter().zip(outputs.clone()) {
            let ((pipe, sink), events) = (io::pipe()?, events.clone());
            relay.add_sink(stream, sink.into())?;
            copiers.push(thread::spawn(move || {
                if let Err(error) = output.copy(pipe) {
                    let _ = events.send(Event::OutputFailed(error));
                }
            }));
        }
        ports.serve(&mut relay)?;
        link.send(start);

        let agent = Self { link: link.clone(), events: events.clone(), input, outputs, detached };
        thread::spawn(move || {
            let report = |error: io::Error| {
                let _ = events.send(Event::Broken(match error.kind() {
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => End::Lost,
                    ErrorKind::InvalidData => {
                        End::failed(format!("the guest's agent sent {error}"))
                    }
                    _ => End::failed(format!("cannot talk to the guest: {error}")),
                }));
            };
            listen(&mut relay, &link, &events).unwrap_or_else(report);
            // The last output goes out before the reason why there is no more.
            relay.finish().unwrap_or_else(report);
            copiers.into_iter().for_each(|copier| drop(copier.join()));
            let _ = events.send(Event::Delivered);
        });
        Ok(agent)
    }

    /// The program has started.
    pub fn begin(&mut self) {
        self.detached.take().into_iter().for_each(Detached::release);
        let (Some((stdin, pipe)), events) = (self.input.take(), self.events.clone()) else {
            return;
        };
        thread::spawn(move || {
            if let Err(error) = stdio::copy_input(&stdin, &pipe) {
                // The program must not take what it has read for the whole.
                std::mem::forget(pipe);
                let _ = events.send(Event::InputFailed(error));
            }
        });
    }

    /// Since when the reader of stdout or stderr has kept us waiting.
    pub fn output_blocked_since(&self) -> Option<Instant> {
        self.outputs.iter().filter_map(Output::blocked_since).min()
    }
}

/// Passes the agent's messages on, up to its last.
fn listen(relay: &mut Relay, link: &Link<ToGuest>, events: &SyncSender<Event>) -> io::Result<()> {
    loop {
        let message = relay.receive()?;
        let is_last = matches!(message, ToHost::Finished { .. } | ToHost::Failed { .. });
        if events.send(Event::Guest(message)).is_err() || is_last {
            link.send(ToGuest::PowerOff);
            return Ok(());
        }
    }
}
