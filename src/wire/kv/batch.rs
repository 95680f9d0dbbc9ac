//! A message's msgpack payload, reduced to the events that decide a prefix hit.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::tag::Tag;
use crate::prefix::hash_bytes;

/// An image's extra key, the deepest value known, lies six levels down.
const MAX_DEPTH: usize = 16;
/// The kinds of cache that keep every block of a prefix, as a sliding window does not.
const WHOLE_PREFIX_KINDS: [&str; 3] = ["full_attention", "mla_attention", "sink_full_attention"];
/// The kinds that keep a window or a state, which a hit needs at its end.
const CHECKPOINT_KINDS: [&str; 4] =
    ["sliding_window", "sliding_window_mla", "chunked_local_attention", "mamba"];

#[derive(Debug, PartialEq)]
pub(crate) struct Batch {
    pub rank: Option<u32>,
    pub events: Vec<Event>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    Stored(Stored),
    /// Pages of a window or a state. They needn't be consecutive, and there may be none.
    Checkpointed(Pages, GroupLayout),
    /// Pages of any kind have been copied to the CPU tier.
    Offloaded(Pages),
    Removed(Pages, Medium),
    Cleared,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Medium {
    Gpu,
    Cpu,
}

/// Pages of one group of layers, each under the hash of its prompt up to its end.
#[derive(Debug, PartialEq)]
pub(crate) struct Pages {
    pub hashes: Vec<u64>,
    pub group: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct GroupLayout {
    pub page_tokens: u32,
    /// 0 for a recurrent state.
    pub window_tokens: u32,
}

/// A run of blocks, of full attention, each the child of the last.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Stored {
    /// The engine's own, which mean nothing but identity here.
    pub hashes: Vec<u64>,
    pub parent: Option<u64>,
    /// Exactly `block_tokens` for each hash.
    pub token_ids: Vec<u32>,
    /// At least 1.
    pub block_tokens: usize,
    pub adapter: Option<String>,
    /// Only with no parent.
    pub salt: Option<String>,
    /// The layers that these blocks are for.
    pub group: u32,
    /// The index of the first block that depends on more than token ids, an adapter and a salt.
    pub first_multimodal: Option<usize>,
    pub tag: Option<Tag>,
}

/// Leaves out events of unknown types and kinds, and those about storage or another host.
pub(crate) fn decode_batch(payload: &[u8]) -> Result<Batch, rmp_serde::decode::Error> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(payload);
    decoder.set_max_depth(MAX_DEPTH);
    decoder.deserialize_seq(BatchVisitor)
}

/// The fields of every type of event, under vLLM's names.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    r#type: String,
    block_hashes: Vec<Hash>,
    parent_block_hash: Option<Hash>,
    token_ids: Vec<u32>,
    block_size: u32,
    lora_id: Option<i64>,
    medium: Option<String>,
    lora_name: Option<String>,
    extra_keys: Option<Vec<Option<Vec<ExtraKey>>>>,
    group_idx: Option<u32>,
    kv_cache_spec_kind: Option<String>,
    kv_cache_spec_sliding_window: Option<u32>,
    locality: Option<String>,
    session_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum ExtraKey {
    Text(String),
    Other(IgnoredAny),
}

impl Fields {
    fn into_event(mut self) -> Option<Event> {
        let medium = match self.medium.as_deref() {
            _ if self.locality.as_deref() == Some("REMOTE") => return None,
            None | Some("GPU") => Medium::Gpu,
            Some("CPU") => Medium::Cpu,
            Some(_) => return None,
        };
        let hashes = self.block_hashes.drain(..).map(|hash| hash.0).collect();
        let pages = Pages { hashes, group: self.group_idx.unwrap_or(0) };
        let kind = self.kv_cache_spec_kind.as_deref().unwrap_or(WHOLE_PREFIX_KINDS[0]);
        match &*self.r#type {
            "BlockStored" if medium == Medium::Cpu => Some(Event::Offloaded(pages)),
            "BlockStored" if WHOLE_PREFIX_KINDS.contains(&kind) => {
                self.into_stored(pages).map(Event::Stored)
            }
            "BlockStored" if CHECKPOINT_KINDS.contains(&kind) => {
                let window_tokens = self.kv_cache_spec_sliding_window.unwrap_or(0);
                let layout = GroupLayout { page_tokens: self.block_size, window_tokens };
                Some(Event::Checkpointed(pages, layout))
            }
            "BlockRemoved" => Some(Event::Removed(pages, medium)),
            "AllBlocksCleared" if medium == Medium::Gpu => Some(Event::Cleared),
            _ => None,
        }
    }

    fn into_stored(self, Pages { hashes, group }: Pages) -> Option<Stored> {
        let Self { token_ids, lora_name: adapter, .. } = self;
        let block_tokens = self.block_size as usize;
        if (self.lora_id.is_some() && adapter.is_none())
            || token_ids.is_empty()
            || hashes.len().checked_mul(block_tokens) != Some(token_ids.len())
        {
            return None;
        }
        let parent = self.parent_block_hash.map(|hash| hash.0);
        let mut salt = None;
        let mut first_multimodal = None;
        for (index, keys) in self.extra_keys.iter().flatten().enumerate() {
            // An adapter's name comes first among every block's keys.
            match keys.as_deref().and_then(|keys| keys.get(usize::from(adapter.is_some())..)) {
                None | Some([]) => {}
                Some([ExtraKey::Text(text)]) if index == 0 && parent.is_none() => {
                    salt = Some(text.clone());
                }
                Some(_) => {
                    first_multimodal = Some(index);
                    break;
                }
            }
        }
        Some(Stored {
            hashes,
            parent,
            token_ids,
            block_tokens,
            adapter,
            salt,
            group,
            first_multimodal,
            tag: self.session_id.as_deref().and_then(Tag::of_session),
        })
    }
}

/// An array's next element. Defaults at its end are left off, and newer releases add to it.
fn next<'de, T: Deserialize<'de> + Default, A: SeqAccess<'de>>(
    array: &mut A,
) -> Result<T, A::Error> {
    Ok(array.next_element()?.unwrap_or_default())
}

struct BatchVisitor;

impl<'de> Visitor<'de> for BatchVisitor {
    type Value = Batch;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an array of a time, events and a rank")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Batch, A::Error> {
        let _time: IgnoredAny = next(&mut array)?;
        let events: Vec<AnyEvent> =
            array.next_element()?.ok_or_else(|| Error::missing_field("events"))?;
        let rank = next(&mut array)?;
        IgnoredAny.visit_seq(array)?;
        Ok(Batch { rank, events: events.into_iter().filter_map(|event| event.0).collect() })
    }
}

struct AnyEvent(Option<Event>);

impl<'de> Deserialize<'de> for AnyEvent {
    fn deserialize<D: Deserializer<'de>>(decoder: D) -> Result<Self, D::Error> {
        decoder.deserialize_any(EventVisitor).map(|fields| Self(fields.into_event()))
    }
}

struct EventVisitor;

impl<'de> Visitor<'de> for EventVisitor {
    type Value = Fields;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an event, as a map or as an array that begins with its type")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Fields, A::Error> {
        Fields::deserialize(MapAccessDeserializer::new(map))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Fields, A::Error> {
        let mut fields = Fields { r#type: next(&mut array)?, ..Fields::default() };
        match &*fields.r#type {
            "BlockStored" => {
                fields.block_hashes = next(&mut array)?;
                fields.parent_block_hash = next(&mut array)?;
                fields.token_ids = next(&mut array)?;
                fields.block_size = next(&mut array)?;
                fields.lora_id = next(&mut array)?;
                fields.medium = next(&mut array)?;
                fields.lora_name = next(&mut array)?;
                fields.extra_keys = next(&mut array)?;
                fields.group_idx = next(&mut array)?;
                fields.kv_cache_spec_kind = next(&mut array)?;
                fields.kv_cache_spec_sliding_window = next(&mut array)?;
            }
            "BlockRemoved" => {
                fields.block_hashes = next(&mut array)?;
                fields.medium = next(&mut array)?;
                fields.group_idx = next(&mut array)?;
            }
            _ => {}
        }
        IgnoredAny.visit_seq(array)?;
        Ok(fields)
    }
}

struct Hash(u64);

impl<'de> Deserialize<'de> for Hash {
    fn deserialize<D: Deserializer<'de>>(decoder: D) -> Result<Self, D::Error> {
        decoder.deserialize_any(HashVisitor).map(Self)
    }
}

struct HashVisitor;

impl Visitor<'_> for HashVisitor {
    type Value = u64;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a block's hash, as an integer or as bytes")
    }

    fn visit_u64<E>(self, hash: u64) -> Result<u64, E> {
        Ok(hash)
    }

    fn visit_i64<E>(self, hash: i64) -> Result<u64, E> {
        Ok(hash.cast_unsigned())
    }

    fn visit_bytes<E>(self, hash: &[u8]) -> Result<u64, E> {
        Ok(hash_bytes(0, hash))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::wire::kv::captured_messages;

    fn decode(events: Value) -> Vec<Event> {
        decode_batch(&rmp_serde::to_vec(&json!([0.5, events])).unwrap()).unwrap().events
    }

    /// Two blocks of two tokens, with these fields changed.
    fn store(changes: Value) -> Vec<Event> {
        let mut event = json!({"block_hashes": [7, 8], "token_ids": [1, 2, 3, 4], "block_size": 2, "type": "BlockStored"});
        event.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        decode(json!([event]))
    }

    fn stored() -> Stored {
        let hashes = vec![7, 8];
        let token_ids = vec![1, 2, 3, 4];
        Stored { hashes, token_ids, block_tokens: 2, ..Stored::default() }
    }

    fn pages(hashes: &[u64], group: u32) -> Pages {
        Pages { hashes: hashes.to_vec(), group }
    }

    #[test]
    fn only_our_own_session_ids_are_tags() {
        for (session, tag) in [(Tag(0xf1).to_string(), Some(Tag(0xf1))), ("f1".to_owned(), None)] {
            let event = Event::Stored(Stored { tag, ..stored() });
            assert_eq!(store(json!({"session_id": session})), [event]);
        }
    }

    #[test]
    fn windows_and_the_tier_need_no_token_ids_for_their_hashes() {
        let window = json!({"kv_cache_spec_kind": "sliding_window", "group_idx": 2, "block_hashes": [8], "kv_cache_spec_sliding_window": 128});
        let layout = GroupLayout { page_tokens: 2, window_tokens: 128 };
        assert_eq!(store(window), [Event::Checkpointed(pages(&[8], 2), layout)]);
        let offloaded = json!({"medium": "CPU", "token_ids": [], "block_size": 0});
        assert_eq!(store(offloaded), [Event::Offloaded(pages(&[7, 8], 0))]);
    }

    #[test]
    fn vllms_own_messages_are_read() {
        let batches: Vec<Batch> =
            captured_messages().iter().map(|m| decode_batch(&m.payload).unwrap()).collect();
        let salted = Stored {
            hashes: vec![158587027064618347, 1527173126770996547],
            token_ids: (1000..1064).collect(),
            block_tokens: 32,
            salt: Some("tenant-a".to_owned()),
            ..Stored::default()
        };
        assert_eq!(batches[3], Batch { rank: Some(0), events: vec![Event::Stored(salted)] });
        let removed = Event::Removed(pages(&[9939604838047613594], 0), Medium::Gpu);
        assert_eq!((&batches[5].events[0], &batches[6].events[0]), (&removed, &Event::Cleared));
    }

    #[test]
    fn arrays_of_any_length_say_what_maps_do() {
        let events = decode(json!([
            ["BlockStored", [7, 8], null, [1, 2, 3, 4], 2],
            ["BlockStored", [7, 8], -1, [1, 2, 3, 4], 2, null, "GPU", null, null, 3, null, null, {"new": []}],
            ["BlockRemoved", [7], "CPU"],
            ["BlockPinned", "anything"],
            ["BlockRemoved", [8], "GPU", 3, "LOCAL"],
            ["AllBlocksCleared"],
        ]));
        let expected = [
            Event::Stored(stored()),
            Event::Stored(Stored { parent: Some(u64::MAX), group: 3, ..stored() }),
            Event::Removed(pages(&[7], 0), Medium::Cpu),
            Event::Removed(pages(&[8], 3), Medium::Gpu),
            Event::Cleared,
        ];
        assert_eq!(events, expected);
    }

    #[test]
    fn hashes_may_be_bytes() {
        let payload = b"\x92\x00\x91\x92\xacBlockRemoved\x93\xc4\x02ab\xc4\x02cd\xc4\x02ab";
        let [Event::Removed(Pages { hashes, .. }, _)] = &decode_batch(payload).unwrap().events[..]
        else {
            panic!("not one removal")
        };
        assert!(hashes[0] == hashes[2] && hashes[0] != hashes[1]);
    }

    #[test]
    fn an_adapter_and_a_salt_are_told_apart_from_an_image() {
        let named = |name: &str| Some(name.to_owned());
        assert_eq!(
            store(json!({"lora_name": "a", "extra_keys": [["a", "s"], ["a"]], "new": [{}]})),
            [Event::Stored(Stored { adapter: named("a"), salt: named("s"), ..stored() })]
        );
        assert_eq!(
            store(json!({"extra_keys": [null, [["image", 0]]]})),
            [Event::Stored(Stored { first_multimodal: Some(1), ..stored() })]
        );
    }

    #[test]
    fn stores_that_promise_no_hit_are_left_out() {
        for changes in [
            json!({"medium": "STORAGE"}),
            json!({"locality": "REMOTE"}),
            json!({"kv_cache_spec_kind": "cross_attention"}),
            json!({"lora_id": 1}),
            json!({"block_size": 3}),
            json!({"block_size": 0, "token_ids": []}),
        ] {
            assert_eq!(store(changes.clone()), [], "{changes}");
        }
    }

    #[test]
    fn deep_nesting_and_false_lengths_are_errors() {
        for payload in [&[0x91; 100_000][..], b"\x92\x00\xdd\xff\xff\xff\xff", b"\x91\x00", b""] {
            assert!(decode_batch(payload).is_err());
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(500))]

        #[test]
        fn whatever_is_read_from_a_damaged_message_has_ids_for_each_block(
            message in 0..7_usize,
            damage in proptest::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        ) {
            let mut payload = captured_messages()[message].payload.to_vec();
            for (place, byte) in damage {
                *place.get_mut(&mut payload) = byte;
            }
            for event in decode_batch(&payload).into_iter().flat_map(|batch| batch.events) {
                if let Event::Stored(Stored { hashes, token_ids, block_tokens, .. }) = event {
                    prop_assert!(block_tokens > 0 && hashes.len() * block_tokens == token_ids.len());
                }
            }
        }
    }
}
