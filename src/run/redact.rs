//! Keeps the credentials in URLs out of files and messages.

use serde_json::Value;

/// `text` with the user, password, query and fragment of a URL in it replaced by `***`.
///
/// It does not parse the URL, because a malformed one holds the same secrets.
pub fn redact_url(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://") else { return text.to_owned() };
    let (user, place) = match rest.rsplit_once('@') {
        // The `@` may be in the query or the `?` in the password, so no part is known to be safe.
        Some((before, _)) if before.contains(['?', '#']) => return format!("{scheme}://***"),
        Some((_, place)) => ("***@", place),
        None => ("", rest),
    };
    match place.find(['?', '#']) {
        Some(mark) => format!("{scheme}://{user}{}***", &place[..=mark]),
        None => format!("{scheme}://{user}{place}"),
    }
}

/// Redacts every string in a JSON document.
pub(super) fn redact_json(value: &mut Value) {
    match value {
        Value::String(text) => *text = redact_url(text),
        Value::Array(items) => items.iter_mut().for_each(redact_json),
        Value::Object(fields) => fields.values_mut().for_each(redact_json),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_secrets_are_removed() {
        for (text, redacted) in [
            ("http://127.0.0.1:4318/base", "http://127.0.0.1:4318/base"),
            ("--push=https://me:secret@gateway/x", "--push=https://***@gateway/x"),
            ("https://me:se/c@ret@gateway", "https://***@gateway"),
            ("https://gateway/v1?token=secret", "https://gateway/v1?***"),
            ("https://gateway/v1#token=secret", "https://gateway/v1#***"),
            ("https://gateway/v1?token=me@secret", "https://***"),
            ("owner=me@example.org", "owner=me@example.org"),
        ] {
            assert_eq!(redact_url(text), redacted);
        }
    }
}
