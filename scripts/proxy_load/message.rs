//! Just enough HTTP/1.1 to read what the proxies under test write.

use std::io::{self, BufRead, BufReader, Read};
use std::net::TcpStream;

pub struct Connection {
    reader: BufReader<TcpStream>,
    pub first_line: String,
    pub body: Vec<u8>,
}

impl Connection {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let reader = BufReader::with_capacity(1 << 16, stream);
        Ok(Self { reader, first_line: String::new(), body: Vec::new() })
    }

    pub fn writer(&self) -> &TcpStream {
        self.reader.get_ref()
    }

    pub fn read_message(&mut self) -> io::Result<()> {
        self.first_line = self.line()?;
        self.body.clear();
        let mut length = 0;
        let mut is_chunked = false;
        while let Some((name, value)) = self.line()?.split_once(':') {
            if name.eq_ignore_ascii_case("content-length") {
                length = value.trim().parse().map_err(io::Error::other)?;
            }
            is_chunked |= name.eq_ignore_ascii_case("transfer-encoding");
        }
        if !is_chunked {
            return self.read_body(length);
        }
        loop {
            let length =
                usize::from_str_radix(self.line()?.trim(), 16).map_err(io::Error::other)?;
            self.read_body(length)?;
            self.line()?;
            if length == 0 {
                return Ok(());
            }
        }
    }

    fn read_body(&mut self, length: usize) -> io::Result<()> {
        let start = self.body.len();
        self.body.resize(start + length, 0);
        self.reader.read_exact(&mut self.body[start..])
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.reader.read_line(&mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line),
        }
    }
}
