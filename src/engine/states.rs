//! What the pool knows of its recurrent states: which are yet to be written, and which are stale.
//!
//! Each turn of a conversation leaves a state. vLLM evicts first any that is two turns old, unless
//! conversations fork there.

use foldhash::HashMap;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Tip {
    /// No turn has gone on from it. It holds the state that its own turn began with, if that was a tip.
    Latest(Option<u64>),
    Extended,
}

#[derive(Debug, Default)]
pub(super) struct States {
    tips: HashMap<u64, Tip>,
    /// Those that the step being scheduled will write.
    unwritten: Vec<u64>,
}

impl States {
    pub fn begin_step(&mut self) {
        self.unwritten.clear();
    }

    pub fn note_unwritten(&mut self, hash: u64) {
        self.unwritten.push(hash);
    }

    pub fn is_unwritten(&self, hash: u64) -> bool {
        self.unwritten.contains(&hash)
    }

    /// Notes a finished turn's first state, junction and last state. Returns one that is now stale.
    pub fn follow(
        &mut self,
        hit: Option<u64>,
        junction: Option<u64>,
        tip: Option<u64>,
    ) -> Option<u64> {
        if let Some(junction) = junction {
            self.tips.remove(&junction);
        }
        let tip = tip.filter(|_| tip != hit && tip != junction)?;
        let Some((hit, Tip::Latest(before))) = hit.and_then(|hit| self.tips.remove_entry(&hit))
        else {
            self.tips.insert(tip, Tip::Latest(None));
            return None;
        };
        self.tips.insert(hit, Tip::Extended);
        self.tips.insert(tip, Tip::Latest(Some(hit)));
        before.filter(|before| self.tips.remove(before).is_some())
    }

    /// Once it follows more than `most` states, forgets those that have been evicted.
    pub fn prune(&mut self, most: usize, is_cached: impl Fn(u64) -> bool) {
        if self.tips.len() > most {
            self.tips.retain(|&hash, _| is_cached(hash));
        }
    }
}
