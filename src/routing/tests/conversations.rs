//! Which requests the router takes for turns of one conversation.

use super::*;
use crate::prefix::{MessageKind, PrefixBuilder};

/// Each message is a letter, repeated to a thousand tokens.
pub(super) fn chat(messages: &str) -> Prefix {
    chat_at(4.0, messages)
}

fn chat_at(bytes_per_token: f32, messages: &str) -> Prefix {
    let mut builder = PrefixBuilder::new(bytes_per_token);
    for letter in messages.bytes() {
        builder.text(&[letter; 4000]);
        builder.end_message(MessageKind::Other);
    }
    builder.finish()
}

impl Rig {
    fn begin(&mut self, name: Option<u64>, prefix: Prefix) -> (RequestId, Dispatch) {
        let arrival = Arrival { session: name.map(SessionId), ..self.arrival(prefix) };
        self.send(arrival)
    }

    /// Serves the prompts one after another, and numbers their conversations.
    pub(super) fn conversations(
        &mut self,
        name: Option<u64>,
        prompts: impl IntoIterator<Item = Prefix>,
    ) -> Vec<usize> {
        let mut seen = indexmap::IndexSet::new();
        let number = |prefix| {
            let (request, dispatch) = self.begin(name, prefix);
            self.end(request, Outcome::Completed);
            seen.insert_full(dispatch.conversation).0
        };
        prompts.into_iter().map(number).collect()
    }
}

#[test]
fn growing_prompts_are_one_conversation_and_questions_after_one_system_prompt_are_not() {
    let mut rig = Rig::new("sticky", 2);
    let prompts = ["sa", "sb", "sc", "saxy", "sbxy", "saxyzw"].map(chat);
    assert_eq!(rig.conversations(None, prompts), [0, 1, 2, 0, 1, 0]);
    assert_eq!(rig.dispatcher.router().conversations(), 3);
}

#[test]
fn a_conversation_goes_on_however_the_estimate_of_its_tokens_moves() {
    for estimates in [[3.0, 5.0, 8.0, 12.0], [12.0, 4.0, 1.0, 6.0]] {
        let chats = ["sabcdefg", "sabcdefgh", "sabcdefghi", "sabcdefghij"];
        let prompts = estimates.into_iter().zip(chats).map(|(size, chat)| chat_at(size, chat));
        assert_eq!(Rig::new("sticky", 2).conversations(None, prompts), [0; 4]);
    }
}

#[test]
fn a_retry_is_no_return_to_the_working_set() {
    let mut rig = Rig::new("leastdelay", 1);
    let (request, _) = rig.begin(Some(7), chat("sa"));
    rig.end(request, Outcome::Cancelled);
    rig.conversations(Some(7), [chat("sa")]);
    assert_eq!(rig.dispatcher.router().working_set_tokens(rig.now, rig.worker(0)), 0);
}

#[test]
fn a_conversation_survives_a_rewritten_tail() {
    let chats = ["sqRt", "sqrtUv", "sqrtuvWx", "sqrtuvwxYz"].map(chat);
    assert_eq!(Rig::new("sticky", 2).conversations(None, chats), [0; 4]);
    let ids = (1..5).map(|turn| branch(1, turn * 8000, 100 + u64::from(turn), turn * 8000 + 1500));
    assert_eq!(Rig::new("sticky", 2).conversations(None, ids), [0; 4]);
}

#[test]
fn agents_under_one_name_are_separate_conversations_of_one_session() {
    let mut rig = Rig::new("leastwork", 2);
    let firsts = ["sa", "sb", "sc"].map(|messages| rig.begin(Some(7), chat(messages)));
    firsts.iter().for_each(|&(request, _)| rig.end(request, Outcome::Completed));
    let seconds = ["saxy", "sbxy", "scxy"].map(|messages| rig.begin(Some(7), chat(messages)).1);
    assert_eq!(seconds.map(|turn| turn.conversation), firsts.map(|(_, turn)| turn.conversation));
    assert_eq!(
        (rig.dispatcher.router().conversations(), seconds.map(|turn| turn.session)),
        (3, [SessionId(7); 3])
    );
}

#[test]
fn a_named_conversation_goes_on_after_its_history_is_compacted() {
    let prompts = ["sa", "sabc", "sabcde", "sZ", "sZfg"].map(chat);
    assert_eq!(Rig::new("sticky", 2).conversations(Some(7), prompts), [0; 5]);
}

#[test]
fn a_finished_session_leaves_the_working_set_at_once() {
    let mut rig = Rig::new("leastdelay", 1);
    rig.conversations(Some(7), ["sa", "sabc"].map(chat));
    let working_set =
        |rig: &Rig| rig.dispatcher.router().working_set_tokens(rig.now, rig.worker(0));
    assert!(working_set(&rig) > 3000);
    rig.apply(Fact::SessionEnded { session: SessionId(7) });
    assert_eq!((working_set(&rig), rig.dispatcher.router().conversations()), (0, 0));
}
