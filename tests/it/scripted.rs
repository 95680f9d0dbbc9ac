//! A server whose replies a test spells out, for the measuring client to be held against.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

/// What every scripted reply claims of its prompt.
pub const PROMPT_TOKENS: u64 = 8;

#[derive(Debug, Clone)]
pub struct Reply {
    status: u16,
    /// Each piece is written after its pause, in milliseconds.
    pieces: Vec<(u64, Vec<u8>)>,
}

impl Reply {
    pub fn status(status: u16) -> Self {
        Self { status, pieces: Vec::new() }
    }

    pub fn event(mut self, pause_ms: u64, data: impl std::fmt::Display) -> Self {
        self.pieces.push((pause_ms, format!("data: {data}\r\n\r\n").into_bytes()));
        self
    }

    pub fn delta(self, pause_ms: u64, delta: Value) -> Self {
        self.event(pause_ms, json!({"choices": [{"delta": delta}]}))
    }

    pub fn finished(self, pause_ms: u64, tokens: u64) -> Self {
        let usage = json!({"prompt_tokens": PROMPT_TOKENS, "completion_tokens": tokens});
        self.event(pause_ms, json!({"choices": [], "usage": usage})).event(0, "[DONE]")
    }

    pub fn saying(text: &str) -> Self {
        Self::status(200).delta(0, json!({"content": text})).finished(0, 1)
    }

    /// One event, which the usage says was this many tokens.
    pub fn tokens(tokens: u64) -> Self {
        Self::status(200).delta(0, json!({"content": "a"})).finished(0, tokens)
    }

    pub fn byte_by_byte(self) -> Self {
        let bytes = self.pieces.iter().flat_map(|(_, bytes)| bytes);
        Self { pieces: bytes.map(|&byte| (1, vec![byte])).collect(), ..self }
    }
}

/// It serves until the tests' process ends.
pub struct ScriptedServer {
    pub url: String,
    bodies: Arc<Mutex<Vec<Value>>>,
}

impl ScriptedServer {
    pub fn new(script: impl Fn(&Value) -> Reply + Send + Sync + 'static) -> Self {
        Self::with_health(200, script)
    }

    pub fn with_health(
        health: u16,
        script: impl Fn(&Value) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            bodies: Arc::default(),
        };
        let bodies = server.bodies.clone();
        let answer = Arc::new(move |path: &str, body: Option<Value>| match (path, body) {
            (_, Some(body)) => {
                bodies.lock().unwrap().push(body.clone());
                script(&body)
            }
            ("/v1/models", _) => Reply {
                status: 200,
                pieces: vec![(0, br#"{"data":[{"id":"scripted"}]}"#.to_vec())],
            },
            ("/health", _) => Reply::status(health),
            _ => Reply::status(404),
        });
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let answer = answer.clone();
                std::thread::spawn(move || serve(&stream, &*answer));
            }
        });
        server
    }

    /// Of the requests so far, in order of arrival.
    pub fn bodies(&self) -> Vec<Value> {
        self.bodies.lock().unwrap().clone()
    }
}

fn serve(mut stream: &TcpStream, answer: &dyn Fn(&str, Option<Value>) -> Reply) -> Option<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head
        .iter()
        .find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    let reply = answer(head.first()?.split(' ').nth(1)?, serde_json::from_slice(&body).ok());
    stream.set_nodelay(true).ok()?;
    write!(
        stream,
        "HTTP/1.1 {} \r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n",
        reply.status
    )
    .ok()?;
    reply.pieces.iter().try_for_each(|(pause_ms, bytes)| {
        std::thread::sleep(Duration::from_millis(*pause_ms));
        stream.write_all(bytes).ok()
    })
}
