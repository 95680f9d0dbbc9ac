//! A blocking client. Dropping its connection or its reply hangs up.

use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use super::TIMEOUT;
use super::http::{Head, chunk, read_bytes, read_line};

#[derive(Debug, Clone)]
pub struct Request {
    head: String,
    body: Vec<u8>,
    chunked: bool,
}

pub fn get(path: &str) -> Request {
    Request::new("GET", path, "")
}

pub fn post(path: &str, body: impl ToString) -> Request {
    Request::new("POST", path, body.to_string()).header("content-type", "application/json")
}

impl Request {
    pub fn new(method: &str, path: &str, body: impl Into<Vec<u8>>) -> Self {
        let head = format!("{method} {path} HTTP/1.1\r\nhost: test\r\n");
        Self { head, body: body.into(), chunked: false }
    }

    pub fn header(self, name: &str, value: impl std::fmt::Display) -> Self {
        Self { head: format!("{}{name}: {value}\r\n", self.head), ..self }
    }

    pub fn host(self, name: &str) -> Self {
        Self { head: self.head.replace("host: test\r\n", &format!("host: {name}\r\n")), ..self }
    }

    pub fn bearer(self, key: &str) -> Self {
        self.header("authorization", format!("Bearer {key}"))
    }

    pub fn session(self, name: impl std::fmt::Display) -> Self {
        self.header("x-session-id", name)
    }

    pub fn chunked(self) -> Self {
        Self { chunked: true, ..self }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let (framing, body) = if self.chunked {
            ("transfer-encoding: chunked".to_owned(), [chunk(&self.body), chunk(b"")].concat())
        } else {
            (format!("content-length: {}", self.body.len()), self.body.clone())
        };
        [format!("{}{framing}\r\n\r\n", self.head).into_bytes(), body].concat()
    }
}

pub trait Socket: Read + Write + Send {}

impl<T: Read + Write + Send> Socket for T {}

pub struct Connection(BufReader<Box<dyn Socket>>);

impl Connection {
    pub fn socket(address: &str) -> TcpStream {
        let socket = TcpStream::connect(address.trim_start_matches("http://")).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.set_nodelay(true).unwrap();
        socket
    }

    pub fn to(address: &str) -> Self {
        Self::over(Self::socket(address))
    }

    pub fn over(socket: impl Socket + 'static) -> Self {
        Self(BufReader::new(Box::new(socket)))
    }

    pub fn write(mut self, bytes: &[u8]) -> Self {
        self.0.get_mut().write_all(bytes).unwrap();
        self
    }

    pub fn send(self, request: &Request) -> Self {
        self.write(&request.bytes())
    }

    /// Waits for the headers.
    #[track_caller]
    pub fn reply(mut self) -> Reply {
        let head = Head::read(&mut self.0).unwrap();
        Reply { status: head.words[1].parse().unwrap(), head, connection: self, ended: false }
    }

    /// Waits for the other end to close, and says whether it sent nothing before that.
    pub fn closes_silently(mut self) -> bool {
        matches!(self.0.read(&mut [0]), Ok(0))
    }
}

pub struct Reply {
    pub status: u16,
    head: Head,
    connection: Connection,
    ended: bool,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.header(name)
    }

    #[track_caller]
    pub fn worker(&self) -> usize {
        self.header("x-warmlane-worker").unwrap().parse().unwrap()
    }

    /// The body's next chunk, or all of one that has a length. Empty at the end.
    pub fn piece(&mut self) -> io::Result<String> {
        let from = &mut self.connection.0;
        let bytes = if self.ended {
            Vec::new()
        } else if self.head.header("transfer-encoding").is_some() {
            let length = usize::from_str_radix(&read_line(from)?, 16).unwrap();
            self.ended = length == 0;
            let bytes = read_bytes(from, length)?;
            read_line(from)?;
            bytes
        } else {
            self.ended = true;
            read_bytes(from, self.head.length())?
        };
        Ok(String::from_utf8(bytes).unwrap())
    }

    /// The rest of the body.
    #[track_caller]
    pub fn text(&mut self) -> String {
        let mut text = String::new();
        while !self.ended {
            text += &self.piece().unwrap();
        }
        text
    }

    #[track_caller]
    pub fn json(&mut self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    /// Reads a successful reply to its end.
    #[track_caller]
    pub fn ok(mut self) -> Self {
        let text = self.text();
        assert_eq!(self.status, 200, "{text}");
        self
    }

    /// Checks for an error in OpenAI's shape whose message holds `cause`.
    #[track_caller]
    pub fn refused(mut self, status: u16, cause: &str) -> Self {
        let body = self.json();
        let error = &body["error"];
        assert!(self.status == status && error["code"] == status, "{} {body}", self.status);
        assert!(error["message"].as_str().unwrap().contains(cause), "{body}");
        self
    }

    /// The connection, for another request.
    pub fn reuse(mut self) -> Connection {
        self.text();
        self.connection
    }
}
