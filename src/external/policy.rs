//! A running program as a [`Policy`].

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::Mutex;

use super::Program;
use super::fault::{Fault, MAX_WORD_BYTES, MOST_WORDS, WrongAnswer};
use super::messages::{Answer, Message, id};
use super::process::Process;
use crate::routing::{Candidate, Choice, Event, Policy, Scene, Score, WorkerId};

const QUOTED_CHARS: usize = 200;

pub(super) struct ProgramPolicy {
    program: Program,
    /// `None` after a fault.
    process: RefCell<Option<Process>>,
    /// Those of the last answer, if it had any.
    scores: RefCell<Vec<(WorkerId, f64)>>,
}

impl ProgramPolicy {
    pub fn start(program: Program, seed: u64) -> Self {
        let process = Process::start(&program.command, &program.folder, program.timeout);
        let process = RefCell::new(process.map_err(|fault| program.blame(&fault)).ok());
        let policy = Self { program, process, scores: RefCell::default() };
        policy.talk(|process| process.tell(&Message::start(seed, &policy.program.parameters)));
        policy
    }

    fn talk<T>(&self, exchange: impl FnOnce(&mut Process) -> Result<T, Fault>) -> Option<T> {
        let mut process = self.process.borrow_mut();
        let outcome = exchange(process.as_mut()?);
        let give_up = |fault: Fault| {
            self.program.blame(&fault);
            process.take().iter_mut().for_each(Process::kill);
        };
        outcome.map_err(give_up).ok()
    }

    fn ask(&self, process: &mut Process, scene: &Scene<'_>) -> Result<Choice, Fault> {
        process.tell(&Message::of_scene(scene, &self.program.signals))?;
        let line = process.answer()?;
        let answer = serde_json::from_slice(&line).map_err(WrongAnswer::from);
        answer.and_then(|answer| self.choice_of(answer, scene)).map_err(|cause| {
            let line = String::from_utf8_lossy(line.trim_ascii()).replace(char::is_control, " ");
            Fault::Answered { quoted: line.chars().take(QUOTED_CHARS).collect(), cause }
        })
    }

    fn choice_of(&self, answer: Answer, scene: &Scene<'_>) -> Result<Choice, WrongAnswer> {
        let request = id(scene.request().0);
        let candidates = scene.candidates();
        if answer.request != request {
            return Err(WrongAnswer::OtherRequest(request));
        }
        if answer.scores.as_ref().is_some_and(|scores| scores.len() != candidates.len()) {
            return Err(WrongAnswer::Scores(candidates.len()));
        }
        let workers = candidates.iter().map(|candidate| candidate.worker.id());
        self.scores.replace(workers.zip(answer.scores.unwrap_or_default()).collect());
        match (answer.send, answer.hold) {
            (Some(worker), None) => {
                let chosen = candidates.iter().find(|one| id(one.worker.id().0) == worker);
                let chosen = chosen.ok_or(WrongAnswer::UnknownWorker)?;
                Ok(Choice::send(chosen, answer.decision.map_or(Ok(Program::RULE), lasting_word)?))
            }
            (None, Some(hold)) => {
                let time = |seconds: f64| Duration::from_secs_f64(seconds.clamp(0.0, 1e15));
                let until = answer.until.map_or(Duration::MAX, time);
                Ok(Choice::hold_for(hold.into(), until, answer.rank.map_or(scene.arrived(), time)))
            }
            _ => Err(WrongAnswer::Undecided),
        }
    }
}

/// A decision's word lasts as long as we do, so only a few are kept.
fn lasting_word(word: String) -> Result<&'static str, WrongAnswer> {
    static WORDS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut words = WORDS.lock();
    if let Some(known) = words.get(word.as_str()) {
        return Ok(known);
    }
    let is_plain = word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_plain || !(1..=MAX_WORD_BYTES).contains(&word.len()) || words.len() == MOST_WORDS {
        return Err(WrongAnswer::Decision);
    }
    let word = &*word.leak();
    words.insert(word);
    Ok(word)
}

impl Policy for ProgramPolicy {
    fn score(&self, _: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        let scores = self.scores.borrow();
        let own = scores.iter().find(|(worker, _)| *worker == candidate.worker.id());
        Score::new(own.map_or(candidate.prefill_left(), |&(_, score)| score))
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let choice = self.talk(|process| self.ask(process, scene));
        choice.unwrap_or(Choice::send(&scene.candidates()[0], Program::RULE))
    }

    fn on_event(&mut self, now: Duration, event: Event<'_>) {
        if let Some(message) = Message::of_event(now, event) {
            self.talk(|process| process.tell(&message));
        }
    }
}
