//! A worker that answers at once, or streams at a steady pace.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use crate::message::Connection;

const CHUNKS: usize = 256;
const BETWEEN_CHUNKS: Duration = Duration::from_millis(2);

const MODELS: &str = r#"{"object":"list","data":[{"id":"m","object":"model","created":1,"owned_by":"vllm","root":"m","max_model_len":1000000}]}"#;
const CHAT: &str = r#"{"id":"r","object":"chat.completion","created":1,"model":"m","choices":[{"index":0,"message":{"role":"assistant","content":"ok"},"finish_reason":"stop"}],"usage":{"prompt_tokens":9,"completion_tokens":1,"total_tokens":10}}"#;
const COMPLETION: &str = r#"{"id":"r","object":"text_completion","created":1,"model":"m","choices":[{"index":0,"text":"ok","finish_reason":"stop"}],"usage":{"prompt_tokens":9,"completion_tokens":1,"total_tokens":10}}"#;
const TOKEN: &str = r#"{"id":"r","object":"chat.completion.chunk","created":1,"model":"m","choices":[{"index":0,"delta":{"content":" tok"},"logprobs":null,"finish_reason":null}]}"#;

pub fn serve(ports: &[u16]) -> io::Result<()> {
    std::thread::scope(|scope| {
        for &port in ports {
            let listener = TcpListener::bind(("127.0.0.1", port))?;
            scope.spawn(move || {
                for stream in listener.incoming().flatten() {
                    scope.spawn(move || answer_all(stream));
                }
            });
        }
        Ok(())
    })
}

fn answer_all(stream: TcpStream) -> io::Result<()> {
    let mut connection = Connection::new(stream)?;
    loop {
        connection.read_message()?;
        let out = connection.writer();
        let body = &connection.body[..];
        match connection.first_line.split(' ').nth(1).unwrap_or_default() {
            "/v1/chat/completions" if is_streamed(body) => stream_tokens(out),
            "/v1/chat/completions" => reply(out, "200 OK", CHAT),
            "/v1/completions" => reply(out, "200 OK", COMPLETION),
            "/v1/chat/completions/render" => reply(out, "200 OK", &rendered(body)),
            "/v1/completions/render" => reply(out, "200 OK", &format!("[{}]", rendered(body))),
            "/v1/models" => reply(out, "200 OK", MODELS),
            "/version" => reply(out, "200 OK", r#"{"version":"0.29.0"}"#),
            "/health" => reply(out, "200 OK", ""),
            // The preface of HTTP/2.
            "*" => return Ok(()),
            _ => reply(out, "404 Not Found", "{}"),
        }?;
    }
}

/// Only short chats are streamed, so long ones aren't searched.
fn is_streamed(body: &[u8]) -> bool {
    body.len() < 4096 && String::from_utf8_lossy(body).contains(r#""stream":true"#)
}

/// vllm-router has a worker tokenize each prompt before it routes. Four bytes make a token here.
fn rendered(body: &[u8]) -> String {
    let id = |bytes: &[u8; 4]| u32::from_le_bytes(*bytes) % 90_000 + 10_000;
    let ids = body.as_chunks().0.iter().map(id).collect::<Vec<_>>();
    format!(
        r#"{{"request_id":"r","model":"m","features":null,"sampling_params":{{}},"token_ids":{ids:?}}}"#
    )
}

fn reply(mut out: &TcpStream, status: &str, body: &str) -> io::Result<()> {
    let head = format!("HTTP/1.1 {status}\r\ncontent-type: application/json");
    out.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())
}

fn stream_tokens(mut out: &TcpStream) -> io::Result<()> {
    let event = |data: &str| format!("{:x}\r\ndata: {data}\n\n\r\n", data.len() + 8);
    let token = event(TOKEN);
    out.write_all(
        b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n",
    )?;
    for _ in 0..CHUNKS {
        out.write_all(token.as_bytes())?;
        std::thread::sleep(BETWEEN_CHUNKS);
    }
    out.write_all((event("[DONE]") + "0\r\n\r\n").as_bytes())
}
