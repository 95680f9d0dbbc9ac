//! The requests of each scenario.

const SYSTEM_PROMPTS: u64 = 64;
const SESSIONS: usize = 32;
const TURNS: usize = 16;
const ID_PREFIXES: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scenario {
    /// 1 KB: a common system prompt and a new question
    Chat,
    /// Conversations that grow from 112 to 144 KB, in messages of 1 KB
    LongChat,
    /// 32,768 token ids, of which the last 512 are new
    TokenIds,
    /// The short chat, streamed
    Stream,
}

impl Scenario {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "chat" => Some(Self::Chat),
            "long-chat" => Some(Self::LongChat),
            "token-ids" => Some(Self::TokenIds),
            "stream" => Some(Self::Stream),
            _ => None,
        }
    }
}

/// A linear congruential generator, with Knuth's multiplier.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((self.0 >> 32) * limit) >> 32
    }
}

pub struct Bodies {
    scenario: Scenario,
    random: Random,
    /// What the requests begin with, in turn.
    starts: Vec<String>,
    made: usize,
}

/// A message whose text has an escape every dozen words or so.
fn message(role: &str, bytes: usize, random: &mut Random) -> String {
    let mut text = String::with_capacity(bytes + 16);
    while text.len() < bytes {
        text.extend((0..2 + random.below(8)).map(|_| char::from(b'a' + random.below(26) as u8)));
        text.push_str(match random.below(40) {
            0 | 1 => "\\n",
            2 => "\\\" ",
            _ => " ",
        });
    }
    format!(r#"{{"role":"{role}","content":"{text}"}}"#)
}

fn system(seed: u64, bytes: usize) -> String {
    message("system", bytes, &mut Random(seed))
}

fn ids(count: usize, random: &mut Random) -> String {
    (0..count).map(|_| random.below(128_000).to_string()).collect::<Vec<_>>().join(",")
}

impl Bodies {
    pub fn new(scenario: Scenario, seed: u64) -> Self {
        let mut random = Random(seed);
        let starts = match scenario {
            Scenario::Chat | Scenario::Stream => {
                (0..SYSTEM_PROMPTS).map(|n| system(n, 600)).collect()
            }
            Scenario::LongChat => vec![String::new(); SESSIONS],
            Scenario::TokenIds => (0..ID_PREFIXES).map(|_| ids(32_256, &mut random)).collect(),
        };
        Self { scenario, random, starts, made: 0 }
    }

    /// A path and a body.
    pub fn next_request(&mut self) -> (&'static str, String) {
        let round = self.made / self.starts.len();
        let place = self.made % self.starts.len();
        let start = &mut self.starts[place];
        let random = &mut self.random;
        self.made += 1;
        let (path, prompt) = match self.scenario {
            Scenario::TokenIds => {
                ("/v1/completions", format!(r#""prompt":[{start},{}]"#, ids(512, random)))
            }
            Scenario::Chat | Scenario::Stream => {
                let question = message("user", 290, random);
                ("/v1/chat/completions", format!(r#""messages":[{start},{question}]"#))
            }
            Scenario::LongChat => {
                let is_new = round.is_multiple_of(TURNS);
                if is_new {
                    *start = system(0, 8192);
                }
                for role in ["assistant", "user"].repeat(if is_new { 52 } else { 1 }) {
                    *start += &format!(",{}", message(role, 990, random));
                }
                ("/v1/chat/completions", format!(r#""messages":[{start}]"#))
            }
        };
        let stream = self.scenario == Scenario::Stream;
        (path, format!(r#"{{"model":"m","max_tokens":256,"stream":{stream},{prompt}}}"#))
    }
}
