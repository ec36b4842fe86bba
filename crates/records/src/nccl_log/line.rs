//! Finds NCCL's messages in a line, whatever a launcher or another process has put around them.

use std::str::FromStr;

/// What stands before each message, in lower case, and whether that is a warning. `ATTN` is for what NCCL gets by.
const MARKS: [(&str, bool); 3] = [(" nccl info ", false), (" nccl attn ", false), (" nccl warn ", true)];
/// After the process come the GPU, and in a warning its file and function.
const MOST_HEADER_WORDS: usize = 4;
/// The shape of NCCL's default time stamp, with 0 for any digit.
const TIME: &[u8] = b"0000-00-00 00:00:00";

/// A part of a line with single spaces. It is matched in lower case, and quoted as it was written.
#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub written: &'a str,
    pub lower: &'a str,
}

pub struct Message<'a> {
    pub host: &'a str,
    pub pid: u32,
    /// The thread's current GPU.
    pub device: Option<u32>,
    pub is_warning: bool,
    /// What stands between it and the message before, which may end with a time stamp.
    pub before: &'a str,
    pub text: Text<'a>,
}

impl Message<'_> {
    /// The task that a launcher names before each line, as in `[rank3]:`, `3: ` or `[1,3]<stdout>:`.
    pub fn label(&self) -> Option<&str> {
        let in_brackets = || {
            self.before.strip_prefix('[')?.split_once(']').filter(|(_, rest)| rest.starts_with([':', '<']))
        };
        let (label, _) = in_brackets().or(self.before.split_once(": "))?;
        let is_name = label.chars().all(|it| it.is_alphanumeric() || it == ',');
        (is_name && label.ends_with(|it: char| it.is_ascii_digit())).then_some(label)
    }
}

impl<'a> Text<'a> {
    fn part(self, start: usize, end: usize) -> Self {
        Self { written: &self.written[start..end], lower: &self.lower[start..end] }
    }

    pub fn has(self, words: &str) -> bool {
        self.lower.contains(words)
    }

    pub fn around(self, words: &str) -> Option<(Self, Self)> {
        let at = self.lower.find(words)?;
        Some((self.part(0, at), self.part(at + words.len(), self.lower.len())))
    }

    pub fn after(self, words: &str) -> Option<Self> {
        Some(self.around(words)?.1)
    }

    pub fn starting_at(self, words: &str) -> Option<Self> {
        Some(self.part(self.lower.find(words)?, self.lower.len()))
    }

    /// The word after the word `key`.
    pub fn value<T: FromStr>(self, key: &str) -> Option<T> {
        self.word_after(key)?.parse().ok()
    }

    pub fn word_after(self, key: &str) -> Option<&'a str> {
        self.lower.split(' ').skip_while(|&word| word != key).nth(1)
    }
}

/// A line has several if processes share a stream and one was interrupted.
pub fn messages(line: Text<'_>) -> Vec<Message<'_>> {
    let (mut messages, mut end) = (Vec::new(), line.lower.len());
    for (at, _) in line.lower.rmatch_indices(" nccl ") {
        let Some(&(mark, is_warning)) = MARKS.iter().find(|(mark, _)| line.lower[at..].starts_with(mark))
        else {
            continue;
        };
        let Some((start, host, pid, device)) = header(&line.written[..at]).filter(|_| at + mark.len() <= end)
        else {
            continue;
        };
        let text = line.part(at + mark.len(), line.lower[..end].trim_end().len().max(at + mark.len()));
        messages.push(Message { host, pid, device, is_warning, before: &line.written[..start], text });
        end = start;
    }
    messages.reverse();
    messages
}

/// From text that ends with `host:pid:thread [gpu]` and perhaps a source file: where the host starts, and the three.
fn header(text: &str) -> Option<(usize, &str, u32, Option<u32>)> {
    let (mut end, mut device) = (text.len(), None);
    for word in text.rsplit(' ').take(MOST_HEADER_WORDS) {
        let start = end - word.len();
        if let Some((before, pid)) = process(word) {
            let host = before.rsplit(|it: char| !it.is_alphanumeric() && !"-_.".contains(it)).next()?;
            return Some((start + before.len() - host.len(), host, pid, device));
        }
        device = word.strip_prefix('[').and_then(|word| word.strip_suffix(']')?.parse().ok());
        end = start.checked_sub(1)?;
    }
    None
}

fn process(word: &str) -> Option<(&str, u32)> {
    let (rest, _thread) = word.rsplit_once(':').filter(|(_, thread)| thread.parse::<u64>().is_ok())?;
    let (before, pid) = rest.rsplit_once(':')?;
    Some((before, pid.parse().ok()?))
}

/// The last time stamp in some text, which may be a launcher's.
pub fn time_in(text: &str) -> Option<String> {
    let fits = |(&seen, &wanted): (&u8, &u8)| match wanted {
        b'0' => seen.is_ascii_digit(),
        b' ' => seen == b' ' || seen == b'T',
        _ => seen == wanted,
    };
    let start = text.as_bytes().windows(TIME.len()).rposition(|window| window.iter().zip(TIME).all(fits))?;
    let fraction =
        text[start + TIME.len()..].bytes().take_while(|it| it.is_ascii_digit() || *it == b'.').count();
    Some(text[start..start + TIME.len() + fraction].replace('T', " "))
}
