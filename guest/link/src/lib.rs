//! What `nsgx run` and the guest's agent say to each other over one virtio serial port: messages,
//! and any number of byte streams. Each stream has its own window, so a stalled one holds up
//! nothing else. Both ends are built together; this is not a stable interface.

mod message;
pub mod view;

use std::collections::HashMap;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

pub use message::{Job, Terminal, ToGuest, ToHost, Window};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use view::View;

/// The agent's first bytes. Change them when a message changes.
pub const GREETING: [u8; 8] = *b"nsgx-l01";
/// The name of the virtio serial port.
pub const PORT_NAME: &str = "nsgx.agent";
/// The tag of the virtio-fs device, whose root is what the guest may see of the host's.
pub const FILES_TAG: &str = "nsgx";

pub const STDIN: u32 = 0;
pub const STDOUT: u32 = 1;
pub const STDERR: u32 = 2;
/// The stream of the first connection to a published port.
pub const FIRST_CONNECTION: u32 = 3;

/// `nsgx run`'s exit status when the failure is not the program's.
pub const STATUS_FAILED: u8 = 125;
pub const STATUS_CANNOT_EXECUTE: u8 = 126;
pub const STATUS_NOT_FOUND: u8 = 127;

/// With its frame's header, a chunk fits one 32 KiB write to the port.
const CHUNK: usize = 32 * 1024 - 32;
/// How many chunks of a stream may be unacknowledged.
const WINDOW: usize = 16;
/// Above Linux's limit on a program's arguments and environment.
const MAX_FRAME: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
enum Frame<M> {
    Message(M),
    Data(u32, #[serde(with = "serde_bytes")] Vec<u8>),
    /// The sender has no more.
    End(u32),
    /// The receiver has passed one chunk on.
    Ack(u32),
    /// The receiver takes no more.
    Refuse(u32),
}

#[derive(Default)]
struct Streams {
    chunks: HashMap<u32, mpsc::SyncSender<Vec<u8>>>,
    acks: HashMap<u32, mpsc::SyncSender<()>>,
}

struct Shared {
    frames: mpsc::Sender<Vec<u8>>,
    streams: Mutex<Streams>,
}

impl Shared {
    /// Never blocks. If the other end has gone, the [`Receiver`] reports it.
    fn send<M: Serialize>(&self, frame: &Frame<M>) {
        let mut bytes = postcard::to_extend(frame, vec![0; 4]).expect("frames are serialisable");
        let size = u32::try_from(bytes.len() - 4).expect("frames are far below 4 GiB");
        bytes[..4].copy_from_slice(&size.to_le_bytes());
        let _ = self.frames.send(bytes);
    }

    fn streams(&self) -> MutexGuard<'_, Streams> {
        self.streams.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One end of the link, which sends messages of type `M`.
pub struct Link<M>(Arc<Shared>, PhantomData<fn(M)>);

impl<M> Clone for Link<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

/// Starts a link. Its streams move only while someone is in [`Receiver::receive`].
pub fn open<M, R: Read>(
    reader: R,
    mut writer: impl Write + Send + 'static,
) -> (Link<M>, Receiver<R>) {
    let (frames, queue) = mpsc::channel::<Vec<u8>>();
    thread::spawn(move || queue.iter().try_for_each(|frame| writer.write_all(&frame)));
    let shared = Arc::new(Shared { frames, streams: Mutex::default() });
    let reader = BufReader::with_capacity(2 * CHUNK, reader);
    (Link(shared.clone(), PhantomData), Receiver { shared, reader })
}

impl<M: Serialize> Link<M> {
    pub fn send(&self, message: M) {
        self.0.send(&Frame::Message(message));
    }

    /// Gets ready for a stream. Data that comes before this call is dropped.
    pub fn incoming(&self, stream: u32) -> Incoming {
        let (sender, chunks) = mpsc::sync_channel(WINDOW);
        self.0.streams().chunks.insert(stream, sender);
        Incoming { shared: self.0.clone(), stream, chunks }
    }

    /// Sends `source` until it ends or fails, or the other end takes no more. Returns when all
    /// that was sent has been passed on there.
    pub fn copy_from(&self, stream: u32, mut source: impl Read) {
        let (sender, acks) = mpsc::sync_channel(WINDOW);
        self.0.streams().acks.insert(stream, sender);
        let mut buffer = vec![0; CHUNK];
        let mut in_flight = 0;
        while let Ok(size @ 1..) = patiently(|| source.read(&mut buffer)) {
            self.0.send(&Frame::<()>::Data(stream, buffer[..size].to_vec()));
            in_flight += 1;
            if in_flight == WINDOW && acks.recv().is_ok() {
                in_flight -= 1;
            }
            in_flight -= acks.try_iter().take(in_flight).count();
            if !self.0.streams().acks.contains_key(&stream) {
                break;
            }
        }
        drop(source);
        self.0.send(&Frame::<()>::End(stream));
        acks.iter().take(in_flight).for_each(drop);
        self.0.streams().acks.remove(&stream);
    }
}

/// Retries a transfer that was interrupted, or whose file someone has made non-blocking.
fn patiently(mut transfer: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match transfer() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                thread::sleep(Duration::from_millis(10));
            }
            result => return result,
        }
    }
}

/// A stream from the other end. Dropping it before its end makes the sender stop.
pub struct Incoming {
    shared: Arc<Shared>,
    stream: u32,
    chunks: mpsc::Receiver<Vec<u8>>,
}

impl Incoming {
    /// Writes the stream to `sink` until the stream or the link ends.
    pub fn copy_to(&self, mut sink: impl Write) -> io::Result<()> {
        for chunk in &self.chunks {
            let mut rest = &chunk[..];
            while !rest.is_empty() {
                match patiently(|| sink.write(rest))? {
                    0 => return Err(ErrorKind::WriteZero.into()),
                    size => rest = &rest[size..],
                }
            }
            self.shared.send(&Frame::<()>::Ack(self.stream));
        }
        Ok(())
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        self.shared.streams().chunks.remove(&self.stream);
        self.shared.send(&Frame::<()>::Refuse(self.stream));
    }
}

/// The receiving half of a link. Dropping it ends every open stream.
pub struct Receiver<R> {
    shared: Arc<Shared>,
    reader: BufReader<R>,
}

impl<R: Read> Receiver<R> {
    /// Serves the streams until a message comes. The other end is not trusted: whatever breaks
    /// the protocol is an [`ErrorKind::InvalidData`].
    pub fn receive<M: DeserializeOwned>(&mut self) -> io::Result<M> {
        let broken = |what: &str| io::Error::new(ErrorKind::InvalidData, what);
        loop {
            let mut size = [0; 4];
            self.reader.read_exact(&mut size)?;
            let size = u32::from_le_bytes(size) as usize;
            if size > MAX_FRAME {
                return Err(broken("an oversized frame"));
            }
            let mut bytes = vec![0; size];
            self.reader.read_exact(&mut bytes)?;
            let frame = postcard::from_bytes(&bytes).map_err(|_| broken("a malformed frame"))?;
            let mut streams = self.shared.streams();
            match frame {
                Frame::Message(message) => return Ok(message),
                Frame::Data(_, chunk) if chunk.len() > CHUNK => {
                    return Err(broken("an oversized chunk"));
                }
                Frame::Data(stream, chunk) => {
                    if streams.chunks.get(&stream).is_some_and(|to| to.try_send(chunk).is_err()) {
                        return Err(broken("more data than the window allows"));
                    }
                }
                Frame::Ack(stream) => {
                    if streams.acks.get(&stream).is_some_and(|to| to.try_send(()).is_err()) {
                        return Err(broken("an acknowledgement of nothing"));
                    }
                }
                Frame::End(stream) => drop(streams.chunks.remove(&stream)),
                Frame::Refuse(stream) => drop(streams.acks.remove(&stream)),
            }
        }
    }
}

impl<R> Drop for Receiver<R> {
    fn drop(&mut self) {
        *self.shared.streams() = Streams::default();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn end(socket: UnixStream) -> (Link<u8>, mpsc::Receiver<io::Result<u8>>) {
        let (link, mut receiver) = open(socket.try_clone().unwrap(), socket);
        let (sender, messages) = mpsc::channel();
        thread::spawn(move || {
            loop {
                let message = receiver.receive();
                let failed = message.is_err();
                if sender.send(message).is_err() || failed {
                    break;
                }
            }
        });
        (link, messages)
    }

    #[test]
    fn a_stalled_stream_holds_up_nothing_else_and_stops_when_refused() {
        let (left, right) = UnixStream::pair().unwrap();
        let ((left, _left_messages), (right, messages)) = (end(left), end(right));
        let (stalled, moving) = (right.incoming(1), right.incoming(2));
        let data: Vec<u8> = (0..3_000_000_u32).map(|n| (n % 251) as u8).collect();
        thread::scope(|scope| {
            scope.spawn(|| left.copy_from(1, io::repeat(0)));
            scope.spawn(|| {
                left.copy_from(2, &data[..]);
                left.send(7);
            });
            let mut received = Vec::new();
            moving.copy_to(&mut received).unwrap();
            assert!(received == data);
            assert_eq!(messages.recv().unwrap().unwrap(), 7);
            drop(stalled);
        });
    }

    #[test]
    fn a_peer_that_ignores_the_window_is_an_error() {
        let (left, right) = UnixStream::pair().unwrap();
        let ((left, _left_messages), (right, messages)) = (end(left), end(right));
        let _unread = right.incoming(1);
        (0..=WINDOW).for_each(|_| left.0.send(&Frame::<u8>::Data(1, vec![0])));
        assert_eq!(messages.recv().unwrap().unwrap_err().kind(), ErrorKind::InvalidData);
    }

    #[test]
    fn malformed_frames_are_errors() {
        for bytes in [&[0xff; 4][..], &[1, 0, 0, 0, 99]] {
            let (_, mut receiver) = open::<u8, _>(bytes, io::sink());
            assert_eq!(receiver.receive::<u8>().unwrap_err().kind(), ErrorKind::InvalidData);
        }
    }
}
