//! Our JSON scanner beside crates that could do its job: to find each message's role and content,
//! or the prompt, so that they can be hashed.

#[allow(dead_code)]
#[path = "../../src/wire/scan/mod.rs"]
mod scan;

use std::hint::black_box;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::value::RawValue;
use sonic_rs::LazyValue;

const ROUNDS: usize = 9;
const ROUND: Duration = Duration::from_millis(100);

/// `T` is a value that is left as it was written.
#[derive(Deserialize)]
struct Body<T> {
    messages: Option<Vec<Message<T>>>,
    prompt: Option<T>,
}

#[derive(Deserialize)]
struct Message<T> {
    role: T,
    content: T,
}

impl<T> Body<T> {
    fn bytes(self, of: impl Fn(T) -> usize) -> usize {
        let messages = self.messages.into_iter().flatten().flat_map(|one| [one.role, one.content]);
        messages.chain(self.prompt).map(of).sum()
    }
}

fn ours(body: &[u8]) -> usize {
    let tape = scan::Tape::scan(body, 128).unwrap();
    let [messages, prompt] = tape.root().fields(["messages", "prompt"]);
    let messages = messages.into_iter().flat_map(scan::Json::children);
    let values = messages.flat_map(|one| one.fields(["role", "content"])).chain([prompt]);
    values.flatten().map(|value| value.spelling().len()).sum()
}

fn serde_json_borrowed(body: &[u8]) -> usize {
    serde_json::from_slice::<Body<&RawValue>>(body).unwrap().bytes(|raw| raw.get().len())
}

fn sonic_rs_lazy(body: &[u8]) -> usize {
    sonic_rs::from_slice::<Body<LazyValue>>(body).unwrap().bytes(|raw| raw.as_raw_str().len())
}

/// It decodes in place, and the body has to go on unchanged, so it gets a copy.
fn simd_json_tape(body: &[u8]) -> usize {
    let mut copy = body.to_vec();
    let tape = simd_json::to_tape(&mut copy).unwrap();
    let length = |key| tape.as_value().get(key)?.as_array().map(|list| list.len());
    length("messages").or(length("prompt")).unwrap()
}

/// Like source code and tool output, it has line ends and quotes to escape.
fn text(bytes: usize, seed: usize) -> String {
    let word = |n: usize| match (n * 7 + seed) % 40 {
        0 | 1 => "line\n",
        2 => "\"quoted\" ",
        _ => "words ",
    };
    (0..bytes / 6).map(word).collect()
}

fn chat(messages: usize, bytes: usize) -> serde_json::Value {
    let message = |n| serde_json::json!({"role": "user", "content": text(bytes / messages, n)});
    serde_json::json!({"model": "m", "messages": Vec::from_iter((0..messages).map(message))})
}

fn micros_a_call(read: fn(&[u8]) -> usize, body: &[u8]) -> f64 {
    let start = Instant::now();
    let mut calls = 0;
    while start.elapsed() < ROUND {
        (0..20).for_each(|_| assert!(read(black_box(body)) > 0));
        calls += 20;
    }
    start.elapsed().as_secs_f64() * 1e6 / f64::from(calls)
}

fn main() {
    let ids = Vec::from_iter((0..32_768_u64).map(|n| n * 2_654_435_761 % 128_000));
    let readers = [ours, serde_json_borrowed, sonic_rs_lazy, simd_json_tape];
    println!("| Body | Ours, µs | serde_json | sonic-rs | simd-json |\n|---|--:|--:|--:|--:|");
    for (name, body) in [
        ("1 KB chat", chat(2, 1000)),
        ("128 KB chat of 110 messages", chat(110, 128 << 10)),
        ("32k token ids", serde_json::json!({"model": "m", "prompt": ids})),
    ] {
        let body = body.to_string().into_bytes();
        let rounds = [(); ROUNDS].map(|()| readers.map(|read| micros_a_call(read, &body)));
        let [ours, others @ ..] = std::array::from_fn::<_, 4, _>(|reader| {
            let mut times = rounds.map(|round| round[reader]);
            times.sort_by(f64::total_cmp);
            times[ROUNDS / 2]
        });
        let ratios = others.map(|time| format!("× {:.1}", time / ours));
        println!("| {name} | {ours:.1} | {} |", ratios.join(" | "));
    }
}
