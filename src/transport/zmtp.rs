//! One ZeroMQ connection: ZMTP 3.0 over TCP, with no security mechanism.
//!
//! ZeroMQ libraries reconnect unseen, and the one in Rust reserves whatever size a peer announces.
//! Here a break is an error, and a message has a limit.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::accept;
use super::client::{KEEPALIVE, KEEPALIVE_PROBES};

/// The ids of several million tokens, which is far more than one step of an engine stores.
const MAX_MESSAGE_BYTES: usize = 32 << 20;
const MAX_FRAMES: usize = 16;
const READ_BYTES: usize = 16 << 10;
/// Callers that haven't yet said what they are, and how long each may take to.
const MAX_STRANGERS: usize = 16;
const GREETING_TIME: Duration = Duration::from_secs(3);

const GREETING_BYTES: usize = 64;
/// A signature, the version and the mechanism. The rest of a greeting is zeros.
const GREETING: &[u8] = b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL";
const READY: &[u8] = b"\x05READY";
const SOCKET_TYPE: &[u8] = b"Socket-Type";

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the other end closed the connection")]
    Closed,
    #[error("the other end is not a ZeroMQ socket, or wants credentials")]
    NotZeroMq,
    #[error("the other end is a {0:?} socket, and a {1} is needed")]
    WrongPeer(String, &'static str),
    #[error("a message is over the limit of {} MiB or {MAX_FRAMES} frames", MAX_MESSAGE_BYTES >> 20)]
    TooLarge,
}

/// The kind of socket that this end is.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Role {
    Pub,
    /// Subscribes to every topic.
    Sub,
    Dealer,
    Router,
}

impl Role {
    /// Its name, and those of the sockets that it can talk to.
    fn names(self) -> (&'static str, &'static [&'static str]) {
        match self {
            Self::Pub => ("PUB", &["SUB", "XSUB"]),
            Self::Sub => ("SUB", &["PUB", "XPUB"]),
            Self::Dealer => ("DEALER", &["ROUTER"]),
            Self::Router => ("ROUTER", &["DEALER", "REQ"]),
        }
    }
}

pub(crate) struct Connection {
    socket: TcpStream,
    unread: BytesMut,
    decoder: Decoder,
}

impl Connection {
    pub async fn dial(host: &str, port: u16, role: Role) -> Result<Self, Error> {
        Self::greet(TcpStream::connect((host, port)).await?, role).await
    }

    /// The callers that turn out to be sockets of the right kind.
    pub fn callers(listener: impl Into<Arc<TcpListener>>, role: Role) -> BoxStream<'static, Self> {
        stream::unfold(listener.into(), |listener| async {
            Some((accept(&listener).await, listener))
        })
        .map(move |socket| timeout(GREETING_TIME, Self::greet(socket, role)))
        .buffer_unordered(MAX_STRANGERS)
        .filter_map(|greeted| async { greeted.ok()?.ok() })
        .boxed()
    }

    async fn greet(mut socket: TcpStream, role: Role) -> Result<Self, Error> {
        let (name, peers) = role.names();
        socket.set_nodelay(true)?;
        // A subscriber never writes again, so would not otherwise notice that its peer had vanished.
        let probes = TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE);
        SockRef::from(&socket).set_tcp_keepalive(&probes.with_retries(KEEPALIVE_PROBES))?;
        socket.write_all(&introduction(name)).await?;
        let mut connection = Self { socket, unread: BytesMut::new(), decoder: Decoder::default() };
        while !take_greeting(&mut connection.unread)? {
            connection.read().await?;
        }
        let Item::Command(ready) = connection.next_item().await? else {
            return Err(Error::NotZeroMq);
        };
        let peer = String::from_utf8_lossy(socket_type(&ready).ok_or(Error::NotZeroMq)?);
        if !peers.contains(&&*peer) {
            return Err(Error::WrongPeer(peer.chars().take(16).collect(), peers[0]));
        }
        if let Role::Sub = role {
            connection.send(&[b"\x01"]).await?;
        }
        Ok(connection)
    }

    pub async fn send(&mut self, frames: &[&[u8]]) -> Result<(), Error> {
        let mut bytes = Vec::new();
        for (index, frame) in frames.iter().enumerate() {
            put_frame(&mut bytes, if index + 1 < frames.len() { MORE } else { 0 }, frame);
        }
        Ok(self.socket.write_all(&bytes).await?)
    }

    /// The next message's frames. Nothing is lost if this is cancelled.
    pub async fn receive(&mut self) -> Result<Vec<Bytes>, Error> {
        loop {
            if let Item::Message(frames) = self.next_item().await? {
                return Ok(frames);
            }
        }
    }

    async fn next_item(&mut self) -> Result<Item, Error> {
        loop {
            match self.decoder.decode(&mut self.unread)? {
                Some(item) => return Ok(item),
                None => self.read().await?,
            }
        }
    }

    async fn read(&mut self) -> Result<(), Error> {
        self.unread.reserve(READ_BYTES);
        match self.socket.read_buf(&mut self.unread).await? {
            0 => Err(Error::Closed),
            _ => Ok(()),
        }
    }
}

/// The greeting, and the command that says what kind of socket this is.
fn introduction(name: &str) -> Vec<u8> {
    let mut bytes = GREETING.to_vec();
    bytes.resize(GREETING_BYTES, 0);
    let lengths = ([SOCKET_TYPE.len() as u8], (name.len() as u32).to_be_bytes());
    let ready = [READY, &lengths.0, SOCKET_TYPE, &lengths.1, name.as_bytes()].concat();
    put_frame(&mut bytes, COMMAND, &ready);
    bytes
}

/// False if more bytes are needed. Any later version talks down to ours.
fn take_greeting(unread: &mut BytesMut) -> Result<bool, Error> {
    match unread.get(..GREETING_BYTES) {
        None if unread.first().is_none_or(|&first| first == GREETING[0]) => Ok(false),
        Some([0xff, _, _, _, _, _, _, _, _, 0x7f, 3..=u8::MAX, _, mechanism @ ..])
            if mechanism.starts_with(b"NULL\0") =>
        {
            unread.advance(GREETING_BYTES);
            Ok(true)
        }
        _ => Err(Error::NotZeroMq),
    }
}

fn socket_type(ready: &[u8]) -> Option<&[u8]> {
    let mut properties = ready.strip_prefix(READY)?;
    loop {
        let name_length = properties.try_get_u8().ok()?;
        let name = properties.split_off(..usize::from(name_length))?;
        let value_length = properties.try_get_u32().ok()?;
        let value = properties.split_off(..value_length as usize)?;
        if name.eq_ignore_ascii_case(SOCKET_TYPE) {
            return Some(value);
        }
    }
}

fn put_frame(bytes: &mut Vec<u8>, flags: u8, frame: &[u8]) {
    match u8::try_from(frame.len()) {
        Ok(length) => bytes.extend([flags, length]),
        Err(_) => {
            bytes.push(flags | LONG);
            bytes.put_u64(frame.len() as u64);
        }
    }
    bytes.extend_from_slice(frame);
}

#[derive(Debug, PartialEq)]
enum Item {
    Command(Bytes),
    Message(Vec<Bytes>),
}

#[derive(Default)]
struct Decoder {
    /// Of the message that has begun.
    frames: Vec<Bytes>,
}

impl Decoder {
    fn decode(&mut self, unread: &mut BytesMut) -> Result<Option<Item>, Error> {
        loop {
            let mut rest = &unread[..];
            let Ok(flags) = rest.try_get_u8() else { return Ok(None) };
            let length_bytes = if flags & LONG == 0 { 1 } else { 8 };
            let Ok(length) = rest.try_get_uint(length_bytes) else { return Ok(None) };
            let room = MAX_MESSAGE_BYTES - self.frames.iter().map(Bytes::len).sum::<usize>();
            if length > room as u64 || self.frames.len() == MAX_FRAMES {
                return Err(Error::TooLarge);
            }
            if rest.len() < length as usize {
                return Ok(None);
            }
            unread.advance(1 + length_bytes);
            let frame = unread.split_to(length as usize).freeze();
            if flags & COMMAND != 0 {
                return Ok(Some(Item::Command(frame)));
            }
            self.frames.push(frame);
            if flags & MORE == 0 {
                return Ok(Some(Item::Message(std::mem::take(&mut self.frames))));
            }
        }
    }
}

/// What follows a greeting, had it come in reads of this size, and whether it was then refused.
#[cfg(any(test, fuzzing))]
pub(crate) fn read_in_pieces(bytes: &[u8], read_bytes: usize) -> (Vec<Vec<Bytes>>, bool) {
    let mut decoder = Decoder::default();
    let mut unread = BytesMut::new();
    let mut messages = Vec::new();
    for read in bytes.chunks(read_bytes) {
        unread.extend_from_slice(read);
        while let Some(item) = decoder.decode(&mut unread).transpose() {
            match item {
                Ok(Item::Message(frames)) => messages.push(frames),
                Ok(Item::Command(command)) => _ = socket_type(&command),
                Err(_) => return (messages, true),
            }
        }
    }
    (messages, false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_the_same_however_they_are_cut_and_commands_are_passed_over() {
        let (mut bytes, long) = (Vec::new(), [7; 300]);
        put_frame(&mut bytes, MORE, b"");
        put_frame(&mut bytes, 0, &long);
        put_frame(&mut bytes, COMMAND, b"\x04PING\0\0");
        put_frame(&mut bytes, 0, b"last");
        let frames = |frames: &[&[u8]]| frames.iter().map(|f| Bytes::copy_from_slice(f)).collect();
        for read_bytes in [1, 7, usize::MAX] {
            let expected = vec![frames(&[b"", &long]), frames(&[b"last"])];
            assert_eq!(read_in_pieces(&bytes, read_bytes), (expected, false));
        }
    }

    #[test]
    fn a_message_over_the_limit_is_refused_as_soon_as_it_is_announced() {
        let announcing = |length: u64| [&[MORE, 1, 0, LONG][..], &length.to_be_bytes()].concat();
        let is_refused = |bytes: &[u8]| read_in_pieces(bytes, 1).1;
        assert!(!is_refused(&announcing(MAX_MESSAGE_BYTES as u64 - 1)));
        assert!(is_refused(&announcing(MAX_MESSAGE_BYTES as u64)));
        assert!(is_refused(&announcing(u64::MAX)));
        assert!(is_refused(&[MORE, 0].repeat(MAX_FRAMES + 1)));
    }

    #[test]
    fn only_a_greeting_that_wants_no_credentials_is_taken() {
        let ours = introduction("PUB");
        let take = |bytes: &[u8]| take_greeting(&mut bytes.into()).ok();
        assert_eq!((take(&ours), take(&ours[..63])), (Some(true), Some(false)));
        assert_eq!(socket_type(&ours[GREETING_BYTES + 2..]), Some(&b"PUB"[..]));
        assert_eq!(take(b"HTTP/1.1 400"), None);
        assert_eq!(take(&[&ours[..12], b"CURVE", &ours[17..]].concat()), None);
    }
}
