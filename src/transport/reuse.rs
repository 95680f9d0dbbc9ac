//! Tells a pooled connection that the server had closed from a new one that failed.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection};

/// Rides on each reply and error of a connection, and says whether it has carried a reply.
#[derive(Debug, Clone, Default)]
struct Answered(Arc<AtomicBool>);

pub(super) fn note_reply(extensions: &http::Extensions) {
    if let Some(Answered(answered)) = extensions.get() {
        answered.store(true, Ordering::Relaxed);
    }
}

pub(super) fn was_reused(error: &hyper_util::client::legacy::Error) -> bool {
    let mut extensions = http::Extensions::new();
    error.connect_info().iter().for_each(|connected| connected.get_extras(&mut extensions));
    extensions.get().is_some_and(|Answered(answered)| answered.load(Ordering::Relaxed))
}

#[derive(Debug)]
pub(super) struct Tracked<T> {
    io: T,
    answered: Answered,
}

impl<T> Tracked<T> {
    pub fn new(io: T) -> Self {
        Self { io, answered: Answered::default() }
    }
}

impl<T: Connection> Connection for Tracked<T> {
    fn connected(&self) -> Connected {
        self.io.connected().extra(self.answered.clone())
    }
}

impl<T: Read + Unpin> Read for Tracked<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(context, buffer)
    }
}

impl<T: Write + Unpin> Write for Tracked<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
