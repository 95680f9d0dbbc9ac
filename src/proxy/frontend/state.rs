//! What a serving thread works with.

use std::borrow::Cow;
use std::sync::Arc;

use http::{HeaderMap, HeaderValue};

use super::headers;
use super::limiter::Limiter;
use crate::proxy::accounting::Spans;
use crate::proxy::fleet::Fleet;
use crate::proxy::picker::Picker;
use crate::proxy::request::{Observers, OpenRecord};
use crate::transport::Client;
use crate::wire::Api;

/// The connections to workers are the thread's own, and the rest is shared.
pub(crate) struct Frontend {
    pub fleet: Arc<Fleet>,
    pub picker: Arc<Picker>,
    pub limiter: Arc<Limiter>,
    pub observers: Arc<Observers>,
    pub spans: Option<Arc<Spans>>,
    pub client: Client,
}

impl Frontend {
    /// The record of a request that has just arrived, and its id.
    pub(super) fn open_record(
        &self,
        route: Cow<'static, str>,
        api: Api,
        headers: &HeaderMap,
    ) -> (OpenRecord, HeaderValue) {
        let id = headers::request_id(headers, &self.fleet.settings.load().request_id_headers);
        let mut record =
            self.observers.open(id.to_str().unwrap_or_default().to_owned(), route, api);
        if let Some(spans) = &self.spans {
            record.traced = spans.begin(&record.route, headers).map(Box::new);
        }
        (record, id)
    }
}
