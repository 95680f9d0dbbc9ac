//! Many short chats and now and then a long document, with nothing to reuse. The documents are too
//! rare to show in a p99. The figures are plausible, not measured.

use rand::RngExt;
use rand_distr::Exp1;
use rand_pcg::Pcg64Mcg;

use super::draw::milliseconds;
use super::script::{Session, Turn, assemble};
use crate::trace::Trace;

/// Fifteen minutes' worth. More sessions make the trace longer, at the same rate.
pub(super) const SESSIONS: u32 = 29_000;
const CHATS_PER_SECOND: f64 = 32.0;
const DOCUMENTS_PER_SECOND: f64 = 0.2;

pub(super) fn make(count: u32, random: &mut Pcg64Mcg) -> Trace {
    let rate = CHATS_PER_SECOND + DOCUMENTS_PER_SECOND;
    let mut time = 0.0;
    let session = |_| {
        time += random.sample::<f64, _>(Exp1) / rate;
        let (input, output) = if random.random_bool(DOCUMENTS_PER_SECOND / rate) {
            (20_000.0..100_000.0, 50.0..150.0)
        } else {
            (100.0..500.0, 100.0..300.0)
        };
        let input = random.random_range(input);
        let output = random.random_range(output);
        Session {
            opening: Vec::new(),
            turns: vec![Turn::new(milliseconds(time), None, input, output)],
        }
    };
    assemble(&Vec::from_iter((0..count).map(session)), 0)
}

#[cfg(test)]
mod tests {
    use crate::trace::{Stats, SynthKind};

    #[test]
    fn under_one_request_in_a_hundred_is_a_document_and_nothing_is_reused() {
        let trace = SynthKind::Mixed.make(None, 1).unwrap();
        let documents = trace.requests.iter().filter(|request| request.input_tokens >= 20_000);
        assert!((140..220).contains(&documents.count()));
        let stats = Stats::of(&trace);
        assert!(stats.input_length.p99.unwrap() < 500.0 && stats.apc_ceiling == 0.0);
        assert!((870.0..930.0).contains(&trace.duration()));
    }
}
