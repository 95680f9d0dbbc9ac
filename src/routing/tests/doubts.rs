//! leastdelay among workers that are not what they have seemed.

use std::collections::{BTreeMap, BTreeSet};

use super::*;

#[derive(Clone, Copy)]
enum Event {
    Ask { session: u64, tokens: u32 },
    FirstToken(RequestId),
    End { request: RequestId, session: u64, tokens: u32 },
}

/// When a request was sent, of which session, and to which worker.
type Sent = (f64, u64, u64);

/// Four workers that answer streams of 20 tokens side by side, after delays that a test chooses.
struct Scripted {
    rig: Rig,
    events: BTreeMap<(Duration, usize), Event>,
    scheduled: usize,
}

impl Scripted {
    fn new() -> Self {
        Self { rig: Rig::new("leastdelay", 4), events: BTreeMap::new(), scheduled: 0 }
    }

    fn at(&mut self, seconds: f64, event: Event) {
        self.scheduled += 1;
        self.events.insert((Duration::from_secs_f64(seconds), self.scheduled), event);
    }

    /// `delays` gives the seconds to the first token and from it to the end, by time and worker.
    /// Until `agents_until`, each session asks again 0.3 s after a reply.
    fn run(mut self, agents_until: f64, delays: impl Fn(f64, u64) -> (f64, f64)) -> Vec<Sent> {
        let mut sent = Vec::new();
        while let Some(((now, _), event)) = self.events.pop_first() {
            self.rig.now = now;
            let now = now.as_secs_f64();
            match event {
                Event::Ask { session, tokens } => {
                    let prefix = branch(0, 512, session + 1, tokens);
                    let (request, Answer::Send(dispatch)) = self.rig.ask(session, prefix) else {
                        panic!("a short request was held at {now}");
                    };
                    let (first_token, decode) = delays(now, dispatch.worker.0);
                    self.at(now + first_token, Event::FirstToken(request));
                    self.at(now + first_token + decode, Event::End { request, session, tokens });
                    sent.push((now, session, dispatch.worker.0));
                }
                Event::FirstToken(request) => self.rig.apply(Fact::FirstToken { request }),
                Event::End { request, session, tokens } => {
                    let usage = Usage { output_tokens: Some(20), ..Usage::default() };
                    self.rig.apply(Fact::Ended { request, outcome: Outcome::Completed, usage });
                    if now < agents_until {
                        self.at(now + 0.3, Event::Ask { session, tokens: tokens + 20 });
                    }
                }
            }
        }
        sent
    }
}

/// The requests that each worker got in a span of time.
fn counts(sent: &[Sent], span: std::ops::Range<f64>) -> [usize; 4] {
    [0, 1, 2, 3]
        .map(|worker| sent.iter().filter(|one| span.contains(&one.0) && one.2 == worker).count())
}

/// The pairs of a session and a worker that it used.
fn homes(sent: &[Sent]) -> usize {
    BTreeSet::from_iter(sent.iter().map(|&(_, session, worker)| (session, worker))).len()
}

/// Eight new chats per second.
fn chats(seconds: u32) -> Scripted {
    let mut picture = Scripted::new();
    for chat in 0..8 * seconds {
        picture.at(f64::from(chat) / 8.0, Event::Ask { session: chat.into(), tokens: 1000 });
    }
    picture
}

fn agents(count: u32) -> Scripted {
    let mut picture = Scripted::new();
    for agent in 0..count {
        picture.at(f64::from(agent) * 0.05, Event::Ask { session: agent.into(), tokens: 2000 });
    }
    picture
}

#[test]
fn one_quick_reply_does_not_draw_a_burst() {
    let mut picture = Scripted::new();
    for (session, at) in (0..).zip([0.0, 1.0].into_iter().chain([5.0; 40])) {
        picture.at(at, Event::Ask { session, tokens: 1000 });
    }
    let sent = picture.run(0.0, |now, _| if now < 0.5 { (0.001, 0.001) } else { (0.1, 1.4) });
    let burst = counts(&sent, 4.0..6.0);
    assert!(burst.iter().all(|count| (8..=12).contains(count)), "{burst:?}");
}

#[test]
fn a_worker_that_is_truly_faster_gets_more_but_not_all_of_a_burst() {
    let mut picture = chats(30);
    (1000..1100).for_each(|session| picture.at(31.0, Event::Ask { session, tokens: 1000 }));
    let sent = picture.run(0.0, |_, worker| if worker == 0 { (0.005, 0.05) } else { (0.05, 0.5) });
    let steady = counts(&sent, 20.0..30.0);
    let burst = counts(&sent, 31.0..32.0);
    assert!(steady[0] > 60 && (25..50).contains(&burst[0]), "{steady:?} {burst:?}");
}

#[test]
fn a_worker_that_started_slowly_gets_its_share_again() {
    for slow_until in [4.0, 20.0] {
        let delays = |now: f64, worker| {
            if worker == 3 && now < slow_until { (3.0, 6.0) } else { (0.08, 0.6) }
        };
        let late = counts(&chats(200).run(0.0, delays), 170.0..200.0);
        assert!(late[3] > 40, "{slow_until}: {late:?}");
    }
}

#[test]
fn a_worker_that_stays_slow_is_only_tried_now_and_then() {
    let sent = chats(900).run(0.0, |_, worker| if worker == 3 { (2.4, 18.0) } else { (0.08, 0.6) });
    let late = counts(&sent, 60.0..900.0);
    assert!((1..100).contains(&late[3]), "{late:?}");
}

#[test]
fn sessions_leave_a_worker_that_has_turned_slow() {
    let slowness = |now, worker| if worker == 1 && now > 6.0 { 30.0 } else { 1.0 };
    let sent = agents(16)
        .run(42.0, |now, worker| (0.05 * slowness(now, worker), 0.2 * slowness(now, worker)));
    let [before, after] = [5.0..6.0, 20.0..42.0].map(|span| counts(&sent, span)[1]);
    assert!(before > 0 && after == 0, "{before} {after}");
}

#[test]
fn a_pool_that_changes_speed_as_one_moves_no_warm_session() {
    for factor in [0.05, 10.0] {
        let slowness = |now| if now > 10.0 { factor } else { 1.0 };
        let sent = agents(12).run(60.0, |now, _| (0.05 * slowness(now), 0.6 * slowness(now)));
        assert!(homes(&sent) <= 14, "{factor}: {}", homes(&sent));
    }
}

#[test]
fn noise_in_twin_workers_timings_moves_no_warm_session() {
    let noise = |now: f64, salt| 0.5 + hash_pair(now.to_bits(), salt) as f64 / u64::MAX as f64;
    let sent = agents(12).run(60.0, |now, _| (0.05 * noise(now, 1), 0.6 * noise(now, 2)));
    assert!(sent.len() > 600 && homes(&sent) <= 14, "{}", homes(&sent));
}
