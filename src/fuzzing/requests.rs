//! The routing view of a request, held against serde_json.

use serde_json::Value;

use crate::prefix::PrefixBuilder;
use crate::wire::{Api, RequestView, ScanError, multipart_model, written_otherwise};

/// serde_json's own limit.
const MAX_DEPTH: usize = 128;

fn view(api: Api, body: &[u8]) -> Result<RequestView, ScanError> {
    RequestView::of(api, body, MAX_DEPTH, |_| PrefixBuilder::new(4.0))
}

/// All that serde_json accepts is accepted, with the same fields, and with a prefix that doesn't
/// depend on how the JSON is written.
pub fn request_view(body: &[u8]) {
    multipart_model("multipart/form-data; boundary=b", body);
    let parsed = serde_json::from_slice::<Value>(body).ok().map(|value| {
        let mut sorted = value.clone();
        sorted.sort_all_objects();
        let spellings = [value.to_string(), written_otherwise(&sorted)];
        (value, spellings)
    });
    for api in
        [Api::Completions, Api::Chat, Api::Responses, Api::Messages, Api::Generate, Api::Pooling]
    {
        let seen = view(api, body);
        assert!(seen.iter().all(|seen| seen.prefix.blocks().is_sorted_by_key(|block| block.end)));
        let Some((value, spellings)) = &parsed else { continue };
        let seen = seen.expect("serde_json accepts it");
        let name = |key| value[key].as_str().filter(|name| !name.is_empty());
        assert_eq!(seen.model.as_deref(), name("model"));
        assert_eq!(seen.session.as_deref(), name("session_id").or(name("prompt_cache_key")));
        assert_eq!(seen.stream, value["stream"] == true);
        let [plain, otherwise] = spellings.each_ref().map(|text| {
            let seen = view(api, text.as_bytes()).expect("serde_json wrote it");
            (seen.prefix, seen.text_bytes)
        });
        assert_eq!(plain, otherwise);
    }
}
