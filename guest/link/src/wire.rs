//! Frames on the port. Data is read into the outbox and written from the inbox, with no copy in
//! between: on the emulator, copies are most of what a byte costs.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};

/// A kind, a value and a stream: 4, 4 and 8 bytes.
const HEADER: usize = 16;
/// The most that a stream sends in one turn.
pub const CHUNK: usize = 64 * 1024;
/// How much is gathered before it must be written, and how much is read at once.
pub const BATCH: usize = 256 * 1024;
/// The most that one `write` to the guest's port takes.
const PORT_WRITE: usize = 32 * 1024;
/// Above Linux's limit on a program's arguments and environment.
const MAX_MESSAGE: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A message follows, of `value` bytes.
    Message,
    /// A new stream, to be joined to the port `value`.
    Open,
    /// `value` bytes of the stream follow.
    Data,
    /// The receiver takes `value` more bytes.
    Credit,
    /// The sender has no more.
    End,
    /// The stream is gone, in both directions.
    Reset,
}

pub enum Frame<'a> {
    Message(Vec<u8>),
    Open(u64, u32),
    /// All or a part of what was sent as one frame.
    Data(u64, &'a [u8]),
    Credit(u64, usize),
    End(u64),
    Reset(u64),
}

pub fn broken(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what)
}

pub fn header(kind: Kind, stream: u64, value: usize) -> [u8; HEADER] {
    let value = u32::try_from(value).expect("frames are far below 4 GiB");
    (kind as u128 | u128::from(value) << 32 | u128::from(stream) << 64).to_le_bytes()
}

/// A pipe to the guest's port. Each transfer to the port costs a kick and an interrupt, and a
/// splice is one transfer whatever its size.
struct Funnel(OwnedFd, File);

impl Funnel {
    fn new() -> io::Result<Self> {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_NONBLOCK | OFlag::O_CLOEXEC)?;
        widen(&writer);
        Ok(Self(reader, writer.into()))
    }

    /// Returns how much the port took, and the funnel if nothing is left in it.
    fn pour(mut self, bytes: &[u8], port: &File) -> (usize, Option<Self>) {
        let Ok(size) = self.1.write(bytes) else { return (0, None) };
        let taken = splice(&self.0, None, port, None, size, SpliceFFlags::empty()).unwrap_or(0);
        (taken, (taken == size).then_some(self))
    }
}

/// Lets a pipe hold a batch, if it may.
pub fn widen(pipe: &OwnedFd) {
    let _ = i32::try_from(2 * BATCH).map(|size| fcntl(pipe, FcntlArg::F_SETPIPE_SZ(size)));
}

#[derive(Default)]
pub struct Outbox {
    has_funnel: bool,
    funnel: Option<Funnel>,
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Outbox {
    pub fn new(is_guests: bool) -> Self {
        Self { has_funnel: is_guests, ..Self::default() }
    }

    fn room(&mut self, size: usize) -> &mut [u8] {
        if self.bytes.len() < self.end + size {
            self.bytes.resize(self.end + size, 0);
        }
        &mut self.bytes[self.end..][..size]
    }

    fn append(&mut self, bytes: &[u8]) {
        self.room(bytes.len()).copy_from_slice(bytes);
        self.end += bytes.len();
    }

    pub fn push(&mut self, kind: Kind, stream: u64, value: usize) {
        self.append(&header(kind, stream, value));
    }

    pub fn push_message(&mut self, message: &[u8]) {
        self.push(Kind::Message, 0, message.len());
        self.append(message);
    }

    /// Makes a frame of one read of at most `most` bytes, unless the source has ended.
    pub fn push_data(&mut self, id: u64, mut source: impl Read, most: usize) -> io::Result<usize> {
        let (head, body) = self.room(HEADER + most).split_at_mut(HEADER);
        let size = source.read(body)?;
        if size > 0 {
            head.copy_from_slice(&header(Kind::Data, id, size));
            self.end += HEADER + size;
        }
        Ok(size)
    }

    pub fn is_empty(&self) -> bool {
        self.end == 0
    }

    /// Whether streams must wait.
    pub fn is_full(&self) -> bool {
        self.end >= BATCH
    }

    /// Whether the other end keeps causing answers that it does not read.
    pub fn is_flooded(&self) -> bool {
        self.end > 4 * MAX_MESSAGE
    }

    pub fn clear(&mut self) {
        (self.start, self.end) = (0, 0);
    }

    /// Writes as much as the port takes.
    pub fn flush(&mut self, mut port: &File) {
        if self.has_funnel
            && self.end - self.start > PORT_WRITE
            && let Some(funnel) = self.funnel.take().or_else(|| Funnel::new().ok())
        {
            let taken;
            (taken, self.funnel) = funnel.pour(&self.bytes[self.start..self.end], port);
            self.start += taken;
        }
        while self.start < self.end {
            match port.write(&self.bytes[self.start..self.end]) {
                Ok(size) => self.start += size,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // The other end has gone. Reading reports that, after its last words.
                Err(_) => break,
            }
        }
        self.clear();
    }
}

/// What the next bytes are.
enum Expected {
    Greeting,
    Header,
    Data { stream: u64, left: usize },
    Message { bytes: Vec<u8>, size: usize },
}

pub struct Inbox {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    expected: Expected,
}

impl Inbox {
    pub fn new(expects_greeting: bool) -> Self {
        let expected = if expects_greeting { Expected::Greeting } else { Expected::Header };
        Self { bytes: vec![0; BATCH], start: 0, end: 0, expected }
    }

    pub fn awaits_greeting(&self) -> bool {
        matches!(self.expected, Expected::Greeting)
    }

    /// Reads what the port has, once every frame has been taken. Returns whether it may have more.
    pub fn fill(&mut self, mut port: &File) -> io::Result<bool> {
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        let before = self.end;
        while self.end < self.bytes.len() {
            match port.read(&mut self.bytes[self.end..]) {
                Ok(size @ 1..) => self.end += size,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                _ if self.end > before => break,
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    pub fn next(&mut self) -> io::Result<Option<Frame<'_>>> {
        loop {
            let unread = &self.bytes[self.start..self.end];
            match &mut self.expected {
                Expected::Greeting => {
                    let Some(greeting) = unread.first_chunk() else { return Ok(None) };
                    if *greeting != crate::GREETING {
                        return Err(broken(
                            "the greeting of another version; rebuild initrd.img with `make`",
                        ));
                    }
                    self.start += greeting.len();
                    self.expected = Expected::Header;
                }
                Expected::Data { left: 0, .. } => self.expected = Expected::Header,
                Expected::Data { .. } if unread.is_empty() => return Ok(None),
                Expected::Data { stream, left } => {
                    let size = unread.len().min(*left);
                    *left -= size;
                    self.start += size;
                    return Ok(Some(Frame::Data(
                        *stream,
                        &self.bytes[self.start - size..][..size],
                    )));
                }
                Expected::Message { bytes, size } => {
                    let part = &unread[..unread.len().min(*size - bytes.len())];
                    bytes.extend(part);
                    self.start += part.len();
                    if bytes.len() < *size {
                        return Ok(None);
                    }
                    let message = std::mem::take(bytes);
                    self.expected = Expected::Header;
                    return Ok(Some(Frame::Message(message)));
                }
                Expected::Header => {
                    let Some(header) = unread.first_chunk() else { return Ok(None) };
                    let (kind, value, stream) = parse(header)?;
                    self.start += HEADER;
                    let size = value as usize;
                    self.expected = match kind {
                        Kind::Message if size > MAX_MESSAGE => {
                            return Err(broken("an oversized message"));
                        }
                        Kind::Message => Expected::Message { bytes: Vec::new(), size },
                        Kind::Data => Expected::Data { stream, left: size },
                        Kind::Open => return Ok(Some(Frame::Open(stream, value))),
                        Kind::Credit => return Ok(Some(Frame::Credit(stream, size))),
                        Kind::End => return Ok(Some(Frame::End(stream))),
                        Kind::Reset => return Ok(Some(Frame::Reset(stream))),
                    };
                }
            }
        }
    }
}

fn parse(header: &[u8; HEADER]) -> io::Result<(Kind, u32, u64)> {
    use Kind::{Credit, Data, End, Message, Open, Reset};
    let [a, b, c, d, e, f, g, h, stream @ ..] = *header;
    let number = u32::from_le_bytes([a, b, c, d]);
    let kind = [Message, Open, Data, Credit, End, Reset].into_iter().find(|k| *k as u32 == number);
    let kind = kind.ok_or_else(|| broken("a malformed frame"))?;
    Ok((kind, u32::from_le_bytes([e, f, g, h]), u64::from_le_bytes(stream)))
}
