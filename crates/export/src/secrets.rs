//! Keeps a request's credentials out of a server's answer, since error pages often repeat the path or a key.

use percent_encoding::percent_decode;
use reqwest::header::{AUTHORIZATION, HeaderMap};
use reqwest::{Request, Url};

/// A shorter word of a secret is hidden only where it stands alone, lest it blot out every other word.
const TELLING_LETTERS: usize = 4;
const MAX_QUOTED_CHARS: usize = 200;
/// Of an answer, this much is looked at.
const MAX_READ_BYTES: usize = 4096;

/// The runs of letters and digits in the credentials. Those survive whatever escaping a server applies.
pub struct Secrets(Vec<String>);

impl Secrets {
    /// `request` has the URL's user and password as a header. `headers` are those that its client adds.
    pub fn of(url: &Url, request: &Request, headers: &HeaderMap) -> Self {
        let in_url = [Some(url.username()), url.password(), url.query()].into_iter().flatten();
        let in_headers = headers.values().chain(request.headers().get(AUTHORIZATION));
        let sent = in_url.map(str::as_bytes).chain(in_headers.map(|value| value.as_bytes()));
        let texts = sent
            .flat_map(|bytes| [String::from_utf8_lossy(bytes), percent_decode(bytes).decode_utf8_lossy()]);
        let words = texts.flat_map(|text| Vec::from_iter(text.split(is_gap).map(String::from)));
        Self(words.filter(|word| !word.is_empty()).collect())
    }

    /// The start of `answer` on one line, with `***` for each word that holds a part of a secret.
    pub fn quote(&self, answer: &[u8]) -> String {
        let text = String::from_utf8_lossy(&answer[..answer.len().min(MAX_READ_BYTES)])
            .replace(char::is_control, " ");
        let pieces = text.split_inclusive(is_gap).flat_map(|piece| {
            let (word, gap) = piece.split_at(piece.trim_end_matches(is_gap).len());
            [if self.reveals(word) { "***" } else { word }, gap]
        });
        pieces.flat_map(str::chars).take(MAX_QUOTED_CHARS).collect()
    }

    fn reveals(&self, word: &str) -> bool {
        self.0.iter().any(|secret| secret == word || secret.len() >= TELLING_LETTERS && word.contains(secret))
    }
}

fn is_gap(character: char) -> bool {
    !character.is_alphanumeric()
}
