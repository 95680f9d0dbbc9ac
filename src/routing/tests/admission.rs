//! When leastdelay makes a session wait for room.

use super::*;

impl Rig {
    /// Three agents that fill most of a worker, and have each come back every two seconds.
    pub(super) fn run_agents_on(&mut self, worker: u64) {
        for _ in 0..20 {
            self.pass(2.0);
            self.agents_turn_on(worker);
        }
    }

    fn agents_turn_on(&mut self, worker: u64) {
        for agent in (1..=3).map(|agent| 10 * worker + agent) {
            self.served(worker, agent, prompt(agent, 30_000));
        }
    }

    fn waits_for_room(&mut self, session: u64, prefix: Prefix) -> bool {
        let (request, _) = self.ask(session, prefix);
        let waits = self.dispatcher.waiting_for(WaitReason::Room) == 1;
        self.dispatcher.withdraw(self.now, request);
        waits
    }
}

fn full_of_agents() -> Rig {
    let mut rig = Rig::new("leastdelay", 1);
    rig.run_agents_on(0);
    (100..104).for_each(|chat| _ = rig.decoding(0, chat, prompt(chat, 100)));
    rig
}

#[test]
fn only_a_request_that_would_evict_sessions_that_are_about_to_return_waits() {
    for (session, prefix, waits) in [
        (9, prompt(9, 30_000), true),
        (9, prompt(9, 4000), false),
        (9, prompt(9, 1000), false),
        (1, prompt(1, 42_000), false),
        (9, branch(1, 29_000, 9, 36_000), false),
    ] {
        let tokens = prefix.tokens();
        assert_eq!(full_of_agents().waits_for_room(session, prefix), waits, "{session} {tokens}");
    }
}

#[test]
fn an_eviction_that_would_delay_nobody_else_is_cheaper_than_a_wait() {
    let mut rig = Rig::new("leastdelay", 1);
    rig.run_agents_on(0);
    assert!(!rig.waits_for_room(9, prompt(9, 20_000)));
    assert!(full_of_agents().waits_for_room(9, prompt(9, 20_000)));
}

#[test]
fn a_pool_that_is_full_of_sessions_that_never_return_has_room() {
    let mut rig = Rig::new("leastdelay", 1);
    for session in 0..60 {
        rig.pass(2.0);
        rig.served(0, session, prompt(session, 30_000));
    }
    assert!(!rig.waits_for_room(99, prompt(99, 60_000)));
}

#[test]
fn a_session_waits_until_the_others_stay_away_and_says_that_it_did() {
    let mut rig = full_of_agents();
    rig.ask(9, prompt(9, 30_000));
    let (_, dispatch) = rig.next_release();
    assert_eq!(
        (dispatch.decision, dispatch.waited.of(WaitReason::Room)),
        ("waited_for_room", dispatch.waited.held())
    );
    assert!((1.0..6.0).contains(&dispatch.waited.held().as_secs_f64()), "{dispatch:?}");
}

#[test]
fn a_session_goes_to_a_busier_worker_that_has_room() {
    let mut rig = Rig::new("leastdelay", 2);
    rig.run_agents_on(0);
    for chat in 100..116 {
        rig.decoding(u64::from(chat >= 104), chat, prompt(chat, 100));
    }
    assert_eq!(rig.route(9, prompt(9, 30_000)).0, 1);
}

#[test]
fn while_the_others_keep_returning_the_oldest_is_let_in_after_a_few_prefills_time() {
    let mut rig = full_of_agents();
    let (oldest, _) = rig.ask(8, prompt(8, 40_000));
    rig.pass(2.0);
    rig.agents_turn_on(0);
    rig.ask(9, prompt(9, 40_000));
    let released = loop {
        rig.pass(2.0);
        rig.agents_turn_on(0);
        if let Some(&released) = rig.dispatcher.poll(rig.now).first() {
            break released;
        }
    };
    let (request, Answer::Send(dispatch)) = released else { panic!("{released:?}") };
    assert_eq!((request, dispatch.decision), (oldest, "waited_for_room"));
    assert!((10..45).contains(&dispatch.waited.held().as_secs()), "{dispatch:?}");
}

/// The cache's size after sessions of 10,240 tokens have taken turns on a worker that, as its usage
/// shows, keeps `kept` of them.
fn capacity_after(policy: &str, sessions: u64, kept: u64) -> u32 {
    let mut rig = Rig::new(policy, 1);
    for turn in 0..8 * sessions {
        let request = rig.decoding(0, turn % sessions, prompt(turn % sessions, 10_240));
        let cached_tokens = Some(if turn >= sessions && sessions <= kept { 10_240 } else { 0 });
        let usage = Usage { prompt_tokens: Some(10_240), cached_tokens, output_tokens: None };
        rig.apply(Fact::Ended { request, outcome: Outcome::Completed, usage });
    }
    rig.dispatcher.router().view.picture.index.capacity(0)
}

#[test]
fn a_pool_is_taken_to_be_as_large_as_its_hits_show() {
    assert_eq!(capacity_after("leastdelay", 9, 9), KV_TOKENS);
    assert!((70_000..92_160).contains(&capacity_after("leastdelay", 9, 8)));
    assert!((200_000..230_000).contains(&capacity_after("leastdelay", 20, 20)));
    assert_eq!(capacity_after("leastdelay", 3, 0), KV_TOKENS, "room was not the cause");
    assert_eq!(capacity_after("cache_aware", 20, 20), KV_TOKENS);
}
