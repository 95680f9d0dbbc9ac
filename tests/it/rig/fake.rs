//! A worker that answers as a test tells it to.

use std::collections::{HashMap, VecDeque};
use std::io::{self, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpSocket;

use super::http::{Head, chunk, read_bytes};
use super::{until, wait_for};

pub const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
pub const DONE: &str =
    "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n";

/// A request that a worker has received, and the means to answer it.
#[derive(Clone)]
pub struct Call {
    head: Head,
    pub body: Arc<[u8]>,
    /// Its connection has carried a request before.
    pub reused: bool,
    socket: Arc<TcpStream>,
    closed: Arc<AtomicBool>,
}

impl Call {
    pub fn path(&self) -> &str {
        &self.head.words[1]
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.header(name)
    }

    pub fn mentions(&self, text: &str) -> bool {
        memchr::memmem::find(&self.body, text.as_bytes()).is_some()
    }

    pub fn write(&self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        (&*self.socket).write_all(bytes.as_ref())
    }

    /// `headers` is whole lines.
    pub fn reply(&self, status: u16, headers: &str, body: &str) {
        let length = body.len();
        let _ = self.write(format!(
            "HTTP/1.1 {status} X\r\ncontent-length: {length}\r\n{headers}\r\n{body}"
        ));
    }

    pub fn fail(&self, status: u16) {
        self.reply(
            status,
            "",
            &json!({"error": {"message": "scripted", "code": status}}).to_string(),
        );
    }

    pub fn open_stream(&self) -> &Self {
        let _ = self.write(
            "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n",
        );
        self
    }

    pub fn try_send(&self, events: &str) -> io::Result<()> {
        self.write(chunk(events.as_bytes()))
    }

    pub fn send(&self, events: &str) -> &Self {
        let _ = self.try_send(events);
        self
    }

    /// Sends a stream's last events.
    pub fn end(&self, events: &str) {
        self.send(events).send("");
    }

    /// Answers as a sound worker does.
    pub fn succeed(&self) {
        if self.mentions("\"stream\":true") {
            self.open_stream().send(TOKEN).end(DONE);
        } else {
            self.reply(200, "", r#"{"choices":[]}"#);
        }
    }

    pub fn cut(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    #[track_caller]
    pub fn sees_close(&self) {
        until("the worker's connection to close", || self.closed.load(Ordering::SeqCst));
    }
}

type Script = Arc<dyn Fn(&Call) + Send + Sync>;

#[derive(Default)]
struct State {
    script: Option<Script>,
    /// What probes ask for, by path, with the times that each was served.
    pages: HashMap<&'static str, (u16, String, usize)>,
    /// Statuses for the next requests for `/health`, before its page is served again.
    next_health: VecDeque<u16>,
    key: Option<String>,
    calls: Vec<Call>,
    taken: usize,
    sockets: Vec<Weak<TcpStream>>,
    listening: bool,
}

pub struct Fake {
    pub url: String,
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    acceptor: Mutex<Option<JoinHandle<()>>>,
    /// Bound and never listening, so that the port stays ours while the worker is down.
    _reservation: TcpSocket,
}

impl Fake {
    /// Serves the model `m`, and answers every request at once.
    pub fn new() -> Self {
        // Tests run side by side, and some have hundreds of sockets.
        let _ = rlimit::increase_nofile_limit(u64::MAX);
        let reservation = TcpSocket::new_v4().unwrap();
        reservation.set_reuseaddr(true).unwrap();
        reservation.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = reservation.local_addr().unwrap();
        let fake = Self {
            url: format!("http://{address}"),
            address,
            state: Arc::default(),
            acceptor: Mutex::default(),
            _reservation: reservation,
        };
        fake.page("/health", 200, "");
        fake.page("/metrics", 200, "vllm:kv_cache_usage_perc 0\n");
        fake.serve_models(&["m"]);
        fake.script(Call::succeed);
        fake.start();
        fake
    }

    pub fn script(&self, script: impl Fn(&Call) + Send + Sync + 'static) {
        self.state.lock().script = Some(Arc::new(script));
    }

    /// Leaves requests for the test to answer, through [`Self::next_call`].
    pub fn fall_silent(&self) {
        let mut state = self.state.lock();
        (state.script, state.taken) = (None, state.calls.len());
    }

    pub fn page(&self, path: &'static str, status: u16, body: &str) {
        self.state.lock().pages.insert(path, (status, body.to_owned(), 0));
    }

    pub fn serve_models(&self, names: &[&str]) {
        let entries: Vec<Value> = names.iter().map(|name| json!({"id": name})).collect();
        self.page("/v1/models", 200, &json!({"data": entries}).to_string());
    }

    pub fn miss_one_probe(&self) {
        self.state.lock().next_health.push_back(500);
    }

    pub fn want_key(&self, key: &str) {
        self.state.lock().key = Some(format!("Bearer {key}"));
    }

    /// Returns once a whole probe has begun and ended, which the start of the next one shows.
    #[track_caller]
    pub fn await_probe(&self) {
        let probes = || self.state.lock().pages["/health"].2;
        let before = probes();
        until("a probe", || probes() >= before + 2);
    }

    /// Every request so far, but for probes.
    pub fn calls(&self) -> Vec<Call> {
        self.state.lock().calls.clone()
    }

    /// Lets go of past requests, whose sockets would otherwise add up to the process's limit.
    pub fn forget_calls(&self) {
        let mut state = self.state.lock();
        (state.calls, state.taken) = (Vec::new(), 0);
    }

    pub fn count(&self) -> usize {
        self.state.lock().calls.len()
    }

    #[track_caller]
    pub fn last_call(&self) -> Call {
        self.state.lock().calls.last().unwrap().clone()
    }

    fn take_call(&self) -> Option<Call> {
        let mut state = self.state.lock();
        let call = state.calls.get(state.taken)?.clone();
        state.taken += 1;
        Some(call)
    }

    #[track_caller]
    pub fn next_call(&self) -> Call {
        wait_for("a request to reach the worker", || self.take_call())
    }

    pub fn start(&self) {
        // The standard listener's backlog is too short for a burst.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let _inside = runtime.enter();
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(self.address).unwrap();
        let listener = socket.listen(1024).unwrap().into_std().unwrap();
        listener.set_nonblocking(false).unwrap();
        let state = self.state.clone();
        state.lock().listening = true;
        *self.acceptor.lock() = Some(std::thread::spawn(move || accept(&listener, &state)));
    }

    /// Closes the port and every connection, as a killed process does.
    pub fn stop(&self) {
        let Some(acceptor) = self.acceptor.lock().take() else { return };
        self.state.lock().listening = false;
        let _wake = TcpStream::connect(self.address);
        acceptor.join().unwrap();
        for socket in self.state.lock().sockets.drain(..).filter_map(|socket| socket.upgrade()) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Fake {
    fn drop(&mut self) {
        self.stop();
    }
}

fn accept(listener: &TcpListener, state: &Arc<Mutex<State>>) {
    for socket in listener.incoming().flatten().take_while(|_| state.lock().listening) {
        let _ = socket.set_nodelay(true);
        let socket = Arc::new(socket);
        let state = state.clone();
        state.lock().sockets.push(Arc::downgrade(&socket));
        std::thread::spawn(move || {
            let closed = Arc::default();
            let _ = converse(&socket, &closed, &state);
            closed.store(true, Ordering::SeqCst);
        });
    }
}

fn converse(
    socket: &Arc<TcpStream>,
    closed: &Arc<AtomicBool>,
    state: &Mutex<State>,
) -> io::Result<()> {
    let mut from = BufReader::new(&**socket);
    let mut reused = false;
    loop {
        let head = Head::read(&mut from)?;
        let body = read_bytes(&mut from, head.length())?.into();
        let call = Call { head, body, reused, socket: socket.clone(), closed: closed.clone() };
        let script = state.lock().receive(&call);
        script.inspect(|script| script(&call));
        reused = true;
    }
}

impl State {
    /// Answers what needs no script.
    fn receive(&mut self, call: &Call) -> Option<Script> {
        if self.key.is_some() && call.header("authorization") != self.key.as_deref() {
            call.fail(401);
        } else if let Some(status) = self.next_health.pop_front_if(|_| call.path() == "/health") {
            call.fail(status);
        } else if let Some((status, page, served)) = self.pages.get_mut(call.path()) {
            *served += 1;
            call.reply(*status, "", page);
        } else {
            self.calls.push(call.clone());
            return self.script.clone();
        }
        None
    }
}

pub struct Fleet(Vec<Fake>);

impl Fleet {
    pub fn of(workers: usize) -> Self {
        Self((0..workers).map(|_| Fake::new()).collect())
    }

    pub fn silent(workers: usize) -> Self {
        let fleet = Self::of(workers);
        fleet.iter().for_each(Fake::fall_silent);
        fleet
    }

    pub fn counts(&self) -> Vec<usize> {
        self.iter().map(Fake::count).collect()
    }

    /// The next request to reach any worker, with that worker's index.
    #[track_caller]
    pub fn next_call(&self) -> (usize, Call) {
        let take = |(index, fake): (usize, &Fake)| Some((index, fake.take_call()?));
        wait_for("a request to reach a worker", || self.iter().enumerate().find_map(take))
    }
}

impl std::ops::Deref for Fleet {
    type Target = [Fake];

    fn deref(&self) -> &[Fake] {
        &self.0
    }
}
