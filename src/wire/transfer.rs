//! The two requests by which vLLM's NixlConnector hands a prompt's KV from one worker to another.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Api, with_members};

const KEY: &str = "kv_transfer_params";

/// The client's body, asking for one token and for the prompt's blocks to be kept. `None` if it isn't
/// one that can be edited.
pub(crate) fn prefill_body(api: Api, body: &[u8]) -> Option<Vec<u8>> {
    const ONE_TOKEN: [(&str, &str); 2] = [("max_tokens", "1"), ("min_tokens", "0")];
    let mut members = vec![(KEY, r#"{"do_remote_decode":true}"#), ("stream", "false")];
    let sampling;
    match api {
        Api::Completions => members.extend(ONE_TOKEN),
        Api::Chat => members.extend(ONE_TOKEN.into_iter().chain([("max_completion_tokens", "1")])),
        Api::Responses => members.push(("max_output_tokens", "1")),
        Api::Messages => members.push(("max_tokens", "1")),
        Api::Generate => {
            #[derive(Deserialize)]
            struct Body<'a> {
                #[serde(borrow)]
                sampling_params: Option<&'a RawValue>,
            }
            let given = serde_json::from_slice::<Body<'_>>(body).ok()?.sampling_params;
            let given = given.map_or("{}", RawValue::get);
            sampling = String::from_utf8(with_members(given.as_bytes(), &ONE_TOKEN)?).ok()?;
            members.push(("sampling_params", &sampling));
        }
        Api::Pooling | Api::Other => return None,
    }
    if matches!(api, Api::Completions | Api::Chat | Api::Generate) {
        members.push(("stream_options", "null"));
    }
    with_members(body, &members)
}

/// What a decode worker needs to pull one prompt's KV. Releases add fields, so none is read.
#[derive(Debug)]
pub(crate) struct TransferParameters(Box<RawValue>);

impl TransferParameters {
    /// Those in a prefill worker's reply, if it has any.
    pub fn in_reply(reply: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Reply {
            kv_transfer_params: Option<Box<RawValue>>,
        }
        let given = serde_json::from_slice::<Reply>(reply).ok()?.kv_transfer_params?;
        given.get().starts_with('{').then_some(Self(given))
    }

    /// The client's body, with these added.
    pub fn decode_body(self, body: &[u8]) -> Option<Vec<u8>> {
        with_members(body, &[(KEY, self.0.get())])
    }

    /// A completion that a decode worker refuses, upon which it has the blocks freed.
    pub fn release_body(self) -> Vec<u8> {
        format!(r#"{{"model":"warmlane-release","prompt":"x","{KEY}":{}}}"#, self.0.get()).into()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_prefill_leg_overrides_every_limit_and_keeps_the_clients_bytes() {
        let body = r#"{ "max_tokens": 9, "min_tokens": 3, "stream": true, "seed": 1e400,
            "stream_options": {}, "sampling_params": {"max_tokens": 9, "top_k": 2} }"#;
        let leg = |api| {
            let edited = prefill_body(api, body.as_bytes()).unwrap();
            assert!(edited.starts_with(&body.as_bytes()[..body.len() - 1]));
            let edited = String::from_utf8(edited).unwrap().replace("1e400", "0");
            let edited: Value = edited.parse().unwrap();
            assert_eq!(edited[KEY], json!({"do_remote_decode": true}));
            assert_eq!(edited["stream"], false);
            edited
        };
        for (api, key, value) in [
            (Api::Completions, "max_tokens", json!(1)),
            (Api::Completions, "min_tokens", json!(0)),
            (Api::Completions, "stream_options", Value::Null),
            (Api::Chat, "max_completion_tokens", json!(1)),
            (Api::Responses, "max_output_tokens", json!(1)),
            (Api::Messages, "max_tokens", json!(1)),
            (
                Api::Generate,
                "sampling_params",
                json!({"max_tokens": 1, "top_k": 2, "min_tokens": 0}),
            ),
        ] {
            assert_eq!(leg(api)[key], value, "{api:?}");
        }
    }

    #[test]
    fn parameters_of_any_length_pass_unread_from_the_top_of_a_reply() {
        let given = format!(r#"{{"remote_block_ids": [{:?}], "new": 1.50}}"#, vec![7; 5000]);
        let reply = format!(r#"{{"choices":[{{"{KEY}":{{}}}}],"{KEY}":{given}}}"#);
        let body = TransferParameters::in_reply(reply.as_bytes()).unwrap().decode_body(b"{}");
        assert_eq!(body.unwrap(), format!(r#"{{"{KEY}":{given}}}"#).as_bytes());
        for reply in [json!({}), json!({KEY: null}), json!({KEY: "x"}), json!([])] {
            assert!(TransferParameters::in_reply(reply.to_string().as_bytes()).is_none());
        }
    }
}
