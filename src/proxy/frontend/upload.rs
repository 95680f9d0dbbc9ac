//! Reads a request's body within the limits, and disposes of one that is refused.

use std::time::Duration;

use axum::body::Body;
use bytes::{Bytes, BytesMut};
use http_body::Body as _;
use http_body_util::BodyExt;

use super::limiter::BufferedBytes;
use crate::proxy::request::Refusal;
use crate::proxy::settings::Limits;

/// A client's word for its body's length is taken only this far before the bytes have come.
const MOST_RESERVED: usize = 4 << 20;
const DISCARD_FOR: Duration = Duration::from_secs(10);

pub(super) async fn read(
    body: &mut Body,
    limits: &Limits,
    buffered: &mut BufferedBytes,
) -> Result<Bytes, Refusal> {
    let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    if announced > limits.body_bytes {
        return Err(Refusal::BodyTooLarge(limits.body_bytes));
    }
    let reading = async {
        let mut whole = BytesMut::new();
        while let Some(frame) = body.frame().await {
            let Ok(piece) = frame.map_err(|_| Refusal::BrokenUpload)?.into_data() else { continue };
            if whole.len() + piece.len() > limits.body_bytes {
                return Err(Refusal::BodyTooLarge(limits.body_bytes));
            }
            buffered.grow(piece.len())?;
            if whole.is_empty() {
                if body.is_end_stream() {
                    return Ok(piece);
                }
                whole.reserve(announced.min(MOST_RESERVED));
            }
            whole.extend_from_slice(&piece);
        }
        Ok(whole.freeze())
    };
    tokio::time::timeout(limits.upload, reading)
        .await
        .unwrap_or(Err(Refusal::SlowUpload(limits.upload)))
}

/// Most clients send their whole body before they read. Closing on them would reset the
/// connection, and they would never see why they were refused.
pub(super) fn discard(mut body: Body) {
    if !body.is_end_stream() {
        tokio::spawn(tokio::time::timeout(DISCARD_FOR, async move {
            while let Some(Ok(_)) = body.frame().await {}
        }));
    }
}
