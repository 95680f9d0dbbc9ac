//! The model that a multipart form asks for.

use memchr::memmem;

/// Looks only at the parts' headers, so an uploaded file is searched once and never copied.
pub(crate) fn multipart_model(content_type: &str, body: &[u8]) -> Option<String> {
    let boundary =
        content_type.split(';').find_map(|parameter| parameter.trim().strip_prefix("boundary="))?;
    let delimiter = format!("--{}", boundary.trim_matches('"'));
    let mut starts = memmem::find_iter(body, &delimiter).peekable();
    while let (Some(start), Some(&end)) = (starts.next(), starts.peek()) {
        let part = &body[start..end];
        let headers_end = memmem::find(part, b"\r\n\r\n")?;
        let mut parameters = part[..headers_end].split(|byte| matches!(byte, b';' | b'\r'));
        if parameters
            .any(|parameter| matches!(parameter.trim_ascii(), b"name=\"model\"" | b"name=model"))
        {
            return Some(str::from_utf8(part[headers_end..].trim_ascii()).ok()?.to_owned());
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_model_field_and_not_a_file_that_mentions_one() {
        let body = "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"model\"\r\n\r\n; name=\"model\"\r\n\r\nno\r\n\
                    --b\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nwhisper\r\n--b--\r\n";
        assert_eq!(
            multipart_model("multipart/form-data; boundary=\"b\"", body.as_bytes()).as_deref(),
            Some("whisper")
        );
        assert_eq!(multipart_model("multipart/form-data", body.as_bytes()), None);
    }
}
