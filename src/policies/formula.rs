//! A policy whose score is arithmetic over named signals, so that a file is all it takes.

use std::collections::BTreeMap;

use exmex::{Express, FlatEx, FloatOpsFactory, MatchLiteral};
use serde::Deserialize;
use smallvec::SmallVec;

use crate::routing::{Candidate, Policy, Scene, Score};

/// Bounds the cost of a decision, and the parser's depth.
const MAX_FORMULA_BYTES: usize = 1000;
const MAX_TIE_BREAKS: usize = 3;

// The crate's own numbers have no exponent.
exmex::literal_matcher_from_pattern!(Number, r"^([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?");

type Expression = FlatEx<f64, FloatOpsFactory<f64>, Number>;
pub(crate) type Signal = fn(&Scene<'_>, &Candidate<'_>) -> f64;

/// `docs/policies.md` says what each means.
pub(crate) const SIGNALS: [(&str, Signal); 19] = [
    ("prompt_tokens", |scene, _| scene.tokens().into()),
    ("hit", |_, c| c.hit.into()),
    ("uncached", |_, c| c.uncached.into()),
    ("hit_share", |_, c| c.hit_share()),
    ("is_home", |_, c| c.is_home.into()),
    ("requests", |_, c| c.worker.requests().into()),
    ("prefilling", |_, c| c.worker.prefilling().into()),
    ("decoding", |_, c| (c.worker.requests() - c.worker.prefilling()).into()),
    ("pending_prefill", |_, c| c.worker.pending_prefill() as f64),
    ("decoding_tokens", |_, c| c.worker.decoding_tokens() as f64),
    ("live_tokens", |_, c| c.worker.live_tokens() as f64),
    ("kv_tokens", |_, c| c.worker.kv_tokens().into()),
    ("prefill_seconds", |scene, c| c.worker.costs().prefill_seconds_of(scene.prefix(), c.hit)),
    ("backlog_seconds", |scene, c| c.worker.backlog_seconds(scene.now())),
    ("step_seconds", |scene, c| {
        c.worker.costs().step_seconds(
            c.worker.requests() + 1,
            c.worker.live_tokens() + u64::from(scene.tokens()),
        )
    }),
    ("mean_requests", |scene, _| scene.mean_requests()),
    ("workers", |scene, _| scene.candidates().len() as f64),
    ("index", |_, c| c.worker.index() as f64),
    ("random", |scene, c| scene.random(c)),
];

/// As a file has it. Any other key names a number that the formulas use.
#[derive(Deserialize)]
struct Written {
    score: String,
    #[serde(default)]
    tie_breaks: OneOrMore,
    #[serde(flatten)]
    constants: BTreeMap<String, toml::Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a formula or a list of formulas")]
enum OneOrMore {
    One(String),
    More(Vec<String>),
}

impl Default for OneOrMore {
    fn default() -> Self {
        Self::More(Vec::new())
    }
}

#[derive(Debug, Clone, Copy)]
enum Variable {
    Signal(Signal),
    Constant(f64),
}

#[derive(Debug, Clone)]
struct Term {
    expression: Expression,
    variables: Vec<Variable>,
}

impl Term {
    fn parse(text: &str, constants: &BTreeMap<String, toml::Value>) -> Result<Self, String> {
        if text.len() > MAX_FORMULA_BYTES {
            return Err(format!("a formula is over the limit of {MAX_FORMULA_BYTES} bytes"));
        }
        let spaced = text.replace(char::is_whitespace, " ");
        let expression = Expression::parse(&with_infix_calls(&with_braced(&spaced, constants)))
            .map_err(|error| {
                let hint = unknown_function(&spaced)
                    .unwrap_or_else(|| error.msg().chars().take(200).collect());
                format!("`{text}` is not a formula: {hint}")
            })?;
        let variable = |name: &String| {
            let signal = SIGNALS
                .iter()
                .find(|(known, _)| known == name)
                .map(|&(_, signal)| Variable::Signal(signal));
            let constant = constants
                .get(name)
                .and_then(|value| value.clone().try_into().ok())
                .map(Variable::Constant);
            // So that a signal added later changes no file that has a number of that name.
            constant.or(signal).ok_or_else(|| {
                format!("unknown name `{name}` in `{text}`; the signals are {}", signal_names())
            })
        };
        let variables = expression.var_names().iter().map(variable).collect::<Result<_, _>>()?;
        Ok(Self { expression, variables })
    }

    fn value(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> f64 {
        let values = self.variables.iter().map(|variable| match variable {
            Variable::Signal(signal) => signal(scene, candidate),
            Variable::Constant(value) => *value,
        });
        self.expression.eval(&values.collect::<SmallVec<[f64; 8]>>()).unwrap_or(f64::NAN)
    }
}

/// The parser would otherwise read `max_load` as an operator and a name, and `e` as Euler's number.
fn with_braced(text: &str, constants: &BTreeMap<String, toml::Value>) -> String {
    let ends_a_name = |c: char| !c.is_alphanumeric() && !"_.{}".contains(c);
    let braced = text.split_inclusive(ends_a_name).map(|piece| {
        let (name, rest) = piece.split_at(piece.find(ends_a_name).unwrap_or(piece.len()));
        let is_constant = constants.contains_key(name) && rest != "(";
        if is_constant { format!("{{{name}}}{rest}") } else { piece.to_owned() }
    });
    braced.collect()
}

/// Writes `min(a, b)` as `((a) min (b))`. The parser does that too, but loses count of the
/// parentheses if one call is in another's second argument.
fn with_infix_calls(text: &str) -> String {
    let mut out = String::new();
    // Each open parenthesis has its place in `out`, and its function once a comma has come.
    let mut open: Vec<(usize, Option<&str>)> = Vec::new();
    for character in text.chars() {
        if let (',', Some((place, function))) = (character, open.last_mut()) {
            let before = out[..*place].trim_end();
            if let Some(name) = ["min", "max"].into_iter().find(|name| before.ends_with(name)) {
                out.replace_range(before.len() - name.len()..before.len(), "(  ");
                *function = Some(name);
            }
            if let Some(name) = function {
                out += &format!(") {name} (");
                continue;
            }
        }
        if character == '(' {
            open.push((out.len(), None));
        } else if character == ')' && matches!(open.pop(), Some((_, Some(_)))) {
            out.push(')');
        }
        out.push(character);
    }
    out
}

fn signal_names() -> String {
    SIGNALS.map(|(name, _)| name).join(", ")
}

/// The parser takes a misspelt function for a variable, and then complains of a missing operator.
fn unknown_function(text: &str) -> Option<String> {
    const FUNCTIONS: [&str; 10] =
        ["min", "max", "abs", "signum", "floor", "ceil", "sqrt", "exp", "ln", "log2"];
    let (before_calls, _) = text.rsplit_once('(')?;
    let mut called = before_calls.split('(').filter_map(|part| {
        part.trim_end().rsplit(|c: char| !c.is_alphanumeric() && c != '_').next()
    });
    let name = called.find(|name| !name.is_empty() && !FUNCTIONS.contains(name))?;
    Some(format!("`{name}` is not a function; those include {}", FUNCTIONS.join(", ")))
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Written")]
pub(crate) struct Formula {
    score: Term,
    tie_breaks: Vec<Term>,
}

impl TryFrom<Written> for Formula {
    type Error = String;

    fn try_from(Written { score, tie_breaks, constants }: Written) -> Result<Self, String> {
        let tie_breaks = match tie_breaks {
            OneOrMore::One(only) => vec![only],
            OneOrMore::More(all) => all,
        };
        if tie_breaks.len() > MAX_TIE_BREAKS {
            return Err(format!("`tie_breaks` may have at most {MAX_TIE_BREAKS} formulas"));
        }
        let formula = Self {
            score: Term::parse(&score, &constants)?,
            tie_breaks: tie_breaks
                .iter()
                .map(|text| Term::parse(text, &constants))
                .collect::<Result<_, _>>()?,
        };
        for (name, value) in &constants {
            let mut terms = formula.tie_breaks.iter().chain([&formula.score]);
            let is_number = value.is_float() || value.is_integer();
            if !(is_number && terms.any(|term| term.expression.var_names().contains(name))) {
                return Err(format!(
                    "unknown key `{name}`: expected `score`, `tie_breaks` or a number that they use"
                ));
            }
        }
        Ok(formula)
    }
}

impl Policy for Formula {
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        let score = Score::new(self.score.value(scene, candidate));
        self.tie_breaks.iter().fold(score, |score, term| score.then(term.value(scene, candidate)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn no_signals_name_is_mistaken_for_an_operator() {
        for (name, _) in SIGNALS {
            let term = Term::parse(&format!("2 * {name} + 1"), &BTreeMap::new()).unwrap();
            assert_eq!(term.expression.var_names(), [name]);
        }
    }

    #[test]
    fn a_files_own_number_hides_a_signal_of_its_name() {
        let term = Term::parse("hit", &BTreeMap::from([("hit".to_owned(), 3.into())])).unwrap();
        assert!(matches!(term.variables[..], [Variable::Constant(3.0)]));
    }

    #[test]
    fn a_files_own_number_may_have_any_name() {
        for name in ["max_load", "min_hit", "max", "e", "PI", "exponent"] {
            let constants = BTreeMap::from([(name.to_owned(), 3.into())]);
            let term = Term::parse(&format!("max({name}, 1e0)*{name}"), &constants).unwrap();
            assert_eq!(term.expression.eval(&[3.0]).unwrap(), 9.0, "{name}");
        }
    }

    #[test]
    fn arithmetic_has_its_usual_meaning() {
        for (text, expected) in [
            ("hit - 2 - 3", 3.0),
            ("hit - 2 + 3 - 1", 8.0),
            ("hit / 2 / 4 * 3", 3.0),
            ("1 + hit * 2 ^ 2", 33.0),
            ("max(hit - 10, 1) * min(2, hit)\n + 1", 3.0),
            ("min(1, max(0, hit - 4))", 1.0),
            ("min(9, max(0, hit - 4)) * 2", 8.0),
            ("2 * max (min(hit, 3) + 1, 1 + min(-5, -max(hit, 9)) * -2) - 1", 37.0),
            ("max(1, hit, abs(-7)) + min(3, (2), 4)", 10.0),
            ("2.5e-1 * hit + 1e3", 1002.0),
        ] {
            let term = Term::parse(text, &BTreeMap::new()).unwrap();
            assert_eq!(term.expression.eval(&[8.0]).unwrap(), expected, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]
        #[test]
        fn any_text_is_refused_or_can_be_evaluated(text in r"(hit|min|max|ln|[-+*/^(){},.1eé ]){0,12}") {
            if let Ok(term) = Term::parse(&text, &BTreeMap::new()) {
                prop_assert!(term.expression.eval(&vec![1.0; term.variables.len()]).is_ok());
            }
        }
    }
}
