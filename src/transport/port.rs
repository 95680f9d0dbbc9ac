//! A port that can refuse connections for a while, without being lost to another socket.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::TcpListener;

use super::server::BACKLOG;

pub(crate) enum Port {
    Open(Arc<TcpListener>),
    /// Bound, and not listening.
    Closed(Socket),
}

impl Port {
    pub fn new(listener: TcpListener) -> Self {
        Self::Open(Arc::new(listener))
    }

    /// Its listener, which is a new one if the port was closed.
    pub fn open(&mut self) -> io::Result<Arc<TcpListener>> {
        let listener = match self {
            Self::Open(listener) => return Ok(listener.clone()),
            Self::Closed(socket) => {
                // Connections to the last listener may linger on the port.
                socket.set_reuse_address(true)?;
                socket.listen(BACKLOG as i32)?;
                socket.set_nonblocking(true)?;
                Arc::new(TcpListener::from_std(socket.try_clone()?.into())?)
            }
        };
        *self = Self::Open(listener.clone());
        Ok(listener)
    }

    /// The port refuses once every listener that [`Self::open`] gave has been dropped.
    pub fn close(&mut self) -> io::Result<()> {
        if let Self::Open(listener) = self {
            // The port is shared for a moment, so that it is never free.
            SockRef::from(&**listener).set_reuse_port(true)?;
            *self = Self::Closed(bind_beside(listener.local_addr()?)?);
        }
        Ok(())
    }
}

fn bind_beside(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    let share = |allowed| socket.set_reuse_address(allowed).and(socket.set_reuse_port(allowed));
    share(true)?;
    socket.bind(&address.into())?;
    share(false)?;
    Ok(socket)
}
