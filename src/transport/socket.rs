//! An accepted socket, with bounds on the memory and the time that its client can take up.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::Sleep;

/// hyper grows a connection's buffer to fit its reads, and keeps it while the connection is open.
/// That saves system calls, so this many connections may do it, but thousands would fill the memory.
const ROOMY_CONNECTIONS: usize = 128;
/// Just short of the read that would make hyper grow its first buffer.
const SHORT_READ: usize = 8000;

/// In the whole process, so that the bound doesn't grow with the number of threads.
static OPEN: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Accepted {
    stream: TcpStream,
    pub is_roomy: bool,
    /// For a blocked write. A client that has stopped reading would otherwise stay for ever.
    limit: Option<Duration>,
    /// Runs only while a write is blocked.
    timer: Option<Pin<Box<Sleep>>>,
}

impl Accepted {
    pub fn new(stream: TcpStream, limit: Option<Duration>) -> Self {
        let is_roomy = OPEN.fetch_add(1, Ordering::Relaxed) < ROOMY_CONNECTIONS;
        Self { stream, is_roomy, limit, timer: None }
    }

    /// Closes it as a crash would, so that the client's next read fails.
    pub fn reset(self) {
        // If this fails, the client has gone already.
        let _ = socket2::SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
    }

    fn timed(
        &mut self,
        context: &mut Context<'_>,
        written: Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let (Some(limit), Poll::Pending) = (self.limit, &written) else {
            self.timer = None;
            return written;
        };
        let timer = self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(limit)));
        ready!(timer.as_mut().poll(context));
        tracing::warn!("a client read nothing for {limit:?}, and is cut off (--send-timeout-secs)");
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl Drop for Accepted {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Ordering::Relaxed);
    }
}

impl AsyncRead for Accepted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.is_roomy {
            return Pin::new(&mut self.stream).poll_read(context, buffer);
        }
        // Every chunk of a reply polls for a hang-up, which shouldn't cost clearing the buffer.
        ready!(self.stream.poll_read_ready(context))?;
        let mut part =
            ReadBuf::new(buffer.initialize_unfilled_to(buffer.remaining().min(SHORT_READ)));
        ready!(Pin::new(&mut self.stream).poll_read(context, &mut part))?;
        let length = part.filled().len();
        buffer.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.timed(context, written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.timed(context, written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
