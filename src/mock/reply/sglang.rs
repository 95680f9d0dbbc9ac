//! SGLang's `/generate`, each of whose events repeats all the output so far.

use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::shape::{Heading, Sequence, Shape};
use crate::mock::tokens::{GENERATED, GENERATED_ID};

pub(super) struct SglangGenerate<'a>(pub &'a Heading);

impl SglangGenerate<'_> {
    fn output(&self, sequence: &Sequence, tokens: u32, has_ended: bool) -> Value {
        json!({
            "text": GENERATED.repeat(tokens as usize),
            "output_ids": vec![GENERATED_ID; tokens as usize],
            "meta_info": {
                "id": self.0.id,
                "finish_reason": has_ended.then(|| json!({"type": sequence.finish_reason()})),
                "prompt_tokens": sequence.prompt_tokens,
                "completion_tokens": tokens,
                "cached_tokens": sequence.generated.cached_tokens,
            },
            "index": sequence.index,
        })
    }
}

impl Shape for SglangGenerate<'_> {
    fn whole(&self, all: &[Sequence]) -> Value {
        let output = |one: &Sequence| self.output(one, one.generated.tokens, true);
        match all {
            [one] => output(one),
            _ => all.iter().map(output).collect(),
        }
    }

    fn tokens(&self, sequence: &Sequence, numbers: RangeInclusive<u32>) -> Value {
        self.output(sequence, *numbers.end(), numbers.contains(&sequence.output.tokens))
    }

    fn abort(&self, sequence: &Sequence) -> Option<Value> {
        Some(self.output(sequence, sequence.generated.tokens, true))
    }

    fn closing(&self, _: &[Sequence]) -> Vec<Value> {
        Vec::new()
    }
}
