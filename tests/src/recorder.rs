//! Stands between a client and a server, as the guest's Linux and the host do, and keeps every byte.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

#[derive(Default)]
struct State {
    target: u16,
    delay: Duration,
    /// Of each connection, what the client sent and what the server did.
    connections: Vec<[Vec<u8>; 2]>,
}

/// A port of loopback that leads to another.
pub struct Recorder {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

impl Recorder {
    pub fn start(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { target, ..State::default() }));
        let recorder = Self { port: listener.local_addr().unwrap().port(), state: state.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (number, target, delay) = {
                    let mut state = state.lock().unwrap();
                    state.connections.push(Default::default());
                    (state.connections.len() - 1, state.target, state.delay)
                };
                thread::sleep(delay);
                let Ok(server) = TcpStream::connect(("127.0.0.1", target)) else { continue };
                for (side, ends) in [[&client, &server], [&server, &client]].iter().enumerate() {
                    let ([mut from, mut to], state) =
                        (ends.map(|end| end.try_clone().unwrap()), state.clone());
                    thread::spawn(move || {
                        let mut buffer = [0; 16384];
                        while let Ok(size @ 1..) = from.read(&mut buffer) {
                            state.lock().unwrap().connections[number][side].extend(&buffer[..size]);
                            let _ = to.write_all(&buffer[..size]);
                        }
                        to.shutdown(Shutdown::Write)
                    });
                }
            }
        });
        recorder
    }

    /// From now on, each connection leads there after that long.
    pub fn redirect(&self, target: u16, delay: Duration) {
        let mut state = self.state.lock().unwrap();
        (state.target, state.delay) = (target, delay);
    }

    /// What the latest client sent.
    pub fn last_request(&self) -> Vec<u8> {
        self.state.lock().unwrap().connections.last().expect("there was a client")[0].clone()
    }

    pub fn has_seen(&self, text: &str) -> bool {
        let state = self.state.lock().unwrap();
        state
            .connections
            .iter()
            .flatten()
            .any(|bytes| String::from_utf8_lossy(bytes).contains(text))
    }
}
