//! Keeps secrets out of files and messages. `docs/limits.md` says what counts as one.

use collbench_core::collective::size;

pub(super) const HIDDEN: &str = "***";

/// Anywhere in a name, these make its value a secret.
const SECRET_PARTS: [&str; 7] =
    ["SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "PASSCODE", "CREDENTIAL", "WEBHOOK"];
/// So do these at the end of a word, unless it is one of `PUBLIC_WORDS`.
const SECRET_ENDINGS: [&str; 4] = ["KEY", "PASS", "PWD", "AUTH"];
/// These do so only as whole words.
const SECRET_WORDS: [&str; 13] = [
    "PW",
    "OTP",
    "TOTP",
    "AUTHORIZATION",
    "BEARER",
    "COOKIE",
    "CRED",
    "CREDS",
    "JWT",
    "PSK",
    "SIGNATURE",
    "KEYS",
    "PRIVATE",
];
/// These do so only at the end of a longer name. PAT is a personal access token there, and elsewhere an algorithm.
const SECRET_LAST_WORDS: [&[&str]; 2] = [&["PAT"], &["SESSION", "ID"]];
/// Engineers need to see these, such as InfiniBand's partition, queue and memory keys.
const PUBLIC_WORDS: [&str; 5] = ["PKEY", "QKEY", "RKEY", "LKEY", "BYPASS"];
/// A name that ends in one of these says where a secret is kept, and not what it is.
const PLACE_WORDS: [&str; 3] = ["FILE", "DIR", "PATH"];
/// Switches, and what help texts put after `KEY=`.
const PUBLIC_VALUES: [&str; 8] = ["on", "off", "true", "false", "yes", "no", "none", "value"];

/// How the tokens of well-known services start, and the fewest letters and digits in a row that they hold.
const TOKEN_STARTS: [(&str, usize); 18] = [
    ("ghp_", 4),
    ("gho_", 4),
    ("ghs_", 4),
    ("ghu_", 4),
    ("github_pat_", 4),
    ("glpat-", 4),
    ("glsa_", 4),
    ("xoxb-", 4),
    ("xoxp-", 4),
    ("nvapi-", 4),
    ("sk_live_", 4),
    ("sk-", 16),
    ("hf_", 16),
    ("AKIA", 16),
    ("ASIA", 20),
    ("AIza", 8),
    ("eyJ", 12),
    ("ya29.", 8),
];
/// Fewer letters and digits than this cannot be told from a name.
const MIN_RANDOM_CHARS: usize = 24;
const QUOTES: [char; 3] = ['"', '\'', '`'];

/// Whether a setting or a label must not be copied as it is, because its name or its value looks like a secret.
pub fn is_secret(name: &str, value: &str) -> bool {
    redact_setting(name, value) != value
}

/// The value of a setting or a label as it may be shown: `***` for a secret, and a URL without its credentials.
pub fn redact_setting(name: &str, value: &str) -> String {
    let shown = redact_url(value);
    // A header has a space after its colon. So has a sentence, which is why messages are not read this way.
    let compact = shown.replace(": ", ":");
    let is_hidden = is_named_secret(name, value)
        || redact_words(&compact) != compact
        || shown.contains("PRIVATE KEY")
        || is_random(&shown)
        || is_login(&shown);
    if is_hidden { HIDDEN.into() } else { shown }
}

/// A command line as it may be shown.
pub fn redact_command(arguments: &[String]) -> Vec<String> {
    let flags = [""].into_iter().chain(arguments.iter().map(String::as_str));
    let redact = |(flag, argument): (&str, &String)| {
        let is_its_value = flag.starts_with('-') && !flag.contains('=') && !argument.starts_with('-');
        if is_its_value && is_named_secret(flag, argument) {
            HIDDEN.into()
        } else {
            redact_argument(argument)
        }
    };
    flags.zip(arguments).map(redact).collect()
}

pub(super) fn redact_argument(argument: &str) -> String {
    match argument.split_once('=').filter(|(name, _)| !name.contains("://")) {
        Some((flag, value)) if flag.starts_with('-') && !is_named_secret(flag, value) => {
            format!("{flag}={}", redact_argument(value))
        }
        // It may be a list, as `--env` takes.
        Some((name, values))
            if values.contains(',') && values.split(',').any(|value| is_secret(name, value)) =>
        {
            format!("{name}={HIDDEN}")
        }
        Some((name, value)) => format!("{name}={}", redact_setting(name, value)),
        None => redact_words(&redact_url(argument)),
    }
}

/// A message as it may be shown. It may quote any flag or line.
pub fn redact_text(text: &str) -> String {
    let without_credentials = |word: &str| {
        let url = word.trim_end_matches([' ', '\n', '`', '\'', '"', ':', ',', '.', ')']);
        redact_url(url) + &word[url.len()..]
    };
    redact_words(&String::from_iter(text.split_inclusive([' ', '\n']).map(without_credentials)))
}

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

/// Hides well-known tokens, and the value in `NAME=VALUE`, `NAME:VALUE` or `--NAME VALUE` where the name is that of a secret.
fn redact_words(mut text: &str) -> String {
    let is_in_word = |each: char| each.is_ascii_alphanumeric() || matches!(each, '_' | '-' | '.');
    let mut shown = String::new();
    while let Some(start) = text.find(is_in_word) {
        let (gap, rest) = text.split_at(start);
        let (word, rest) = rest.split_at(rest.find(|each| !is_in_word(each)).unwrap_or(rest.len()));
        shown.extend([gap, if is_known_token(word) { HIDDEN } else { word }]);
        text = rest;
        let quote = gap.chars().next_back().filter(|last| QUOTES.contains(last));
        if let Some(value) = secret_after(word, quote, rest) {
            shown.extend([&rest[..value.start], HIDDEN]);
            text = &rest[value.end..];
        }
    }
    shown + text
}

/// Where `text` holds a secret that it assigns to the `name` before it. `quote` stands before the name.
fn secret_after(name: &str, quote: Option<char>, text: &str) -> Option<std::ops::Range<usize>> {
    let closed = quote.and_then(|quote| text.strip_prefix(quote));
    let (rest, quote) = closed.map_or((text, quote), |rest| (rest, None));
    let is_port_or_line = |rest: &str| {
        let mut after_digits = rest.trim_start_matches(|each: char| each.is_ascii_digit()).chars();
        !after_digits.next().is_some_and(|next| next.is_alphanumeric() || QUOTES.contains(&next))
    };
    // A flag's value is the next word, or the next string of a list.
    let argument = match closed {
        Some(rest) => rest.strip_prefix(',').map(str::trim_start).filter(|next| next.starts_with(QUOTES)),
        None => rest.strip_prefix([' ', '\t']).map(str::trim_start),
    };
    let argument = argument
        .filter(|next| name.starts_with('-') && !next.trim_start_matches(QUOTES).starts_with(['-', '=']));
    let value = match rest.strip_prefix(':') {
        Some(value) if !is_port_or_line(value) => value,
        _ if name.eq_ignore_ascii_case("bearer") && rest.starts_with(' ') => rest.trim_start_matches(' '),
        _ => argument
            .or_else(|| Some(rest.trim_start_matches(' ').strip_prefix('=')?.trim_start_matches(' ')))?,
    };
    if !is_secret_name(&words(name)) {
        return None;
    }
    let (value, quote) =
        value.strip_prefix(QUOTES).map_or((value, quote), |inner| (inner, value.chars().next()));
    let ends = |each: char| quote.map_or(each.is_whitespace(), |quote| each == quote || each == '\n');
    let (start, value) = (text.len() - value.len(), value.split(ends).next()?);
    is_named_secret(name, value.trim_end_matches(['>', ']', ',', '.', '`', '\'']))
        .then_some(start..start + value.len())
}

fn is_named_secret(name: &str, value: &str) -> bool {
    let (words, value) = (words(name), value.trim());
    let is_plain = value.len() <= 3 && value.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-')
        || PUBLIC_VALUES.iter().any(|public| public.eq_ignore_ascii_case(value));
    // In this field, tokens are more often counted than presented.
    let is_count = words.iter().any(|word| word == "TOKENS") && size::parse(value).is_ok();
    is_secret_name(&words) && !is_plain && !is_count
}

fn is_secret_name(words: &[String]) -> bool {
    let is_telling = |word: &str| {
        SECRET_WORDS.contains(&word)
            || SECRET_PARTS.iter().any(|part| word.contains(part))
            || word.contains("TOKEN") && !word.contains("TOKENI")
            || SECRET_ENDINGS.iter().any(|ending| word.ends_with(ending)) && !PUBLIC_WORDS.contains(&word)
    };
    let ends_in = |last: &&[&str]| words.len() > last.len() && words[words.len() - last.len()..] == **last;
    (words.iter().any(|word| is_telling(word)) || SECRET_LAST_WORDS.iter().any(ends_in))
        && !words.last().is_some_and(|last| PLACE_WORDS.contains(&&**last))
}

/// In capitals. Both `api_key2` and `apiKey` give `API` and `KEY`.
fn words(name: &str) -> Vec<String> {
    let runs = name.as_bytes().split(|byte| !byte.is_ascii_alphabetic());
    let words = runs.flat_map(|run| run.chunk_by(|a, b| !(a.is_ascii_lowercase() && b.is_ascii_uppercase())));
    words.map(|word| String::from_utf8_lossy(word).to_ascii_uppercase()).collect()
}

fn alphanumeric_runs(text: &str) -> impl Iterator<Item = &[u8]> {
    text.as_bytes().split(|byte| !byte.is_ascii_alphanumeric())
}

fn is_known_token(word: &str) -> bool {
    let has_run = |least: usize| alphanumeric_runs(word).any(|run| run.len() >= least);
    TOKEN_STARTS.iter().any(|&(start, least)| word.starts_with(start) && has_run(least))
}

/// Whether it holds letters of both cases that are mixed as no name's are. Hashes have one case, and paths are spared.
fn is_random(value: &str) -> bool {
    let starts_anew = |pair: &&[u8]| {
        pair[0].is_ascii_digit() != pair[1].is_ascii_digit()
            || pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase()
    };
    let is_mixed = |run: &[u8]| {
        run.len() >= MIN_RANDOM_CHARS
            && [u8::is_ascii_lowercase, u8::is_ascii_uppercase].iter().all(|case| run.iter().any(case))
            && 4 * run.windows(2).filter(starts_anew).count() > run.len()
    };
    !value.starts_with(['/', '.', '~']) && alphanumeric_runs(value).any(is_mixed)
}

/// `user:password@host`, which a container's `image:tag@sha256:…` resembles.
fn is_login(value: &str) -> bool {
    let login = value.split_once('@').filter(|(_, host)| !host.starts_with("sha256:"));
    login.is_some_and(|(user, _)| user.contains(':') && !user.contains("://"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_loses_only_its_credentials() {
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
            assert_eq!(redact_setting("NCCL_X", text), redacted);
        }
    }

    #[test]
    fn a_telling_name_hides_its_value() {
        let names = "NCCL_PLUGIN_API_TOKEN NCCL_AUTHTOKEN NCCL_TOKEN2 NCCL_API_TOKENS NCCL_S3_SECRET_ACCESS_KEY \
                     NCCL_APIKEY NCCL_LICENSE_KEY NCCL_DB_PASS NCCL_DBPASSWORD NCCL_PWD NCCL_NET_AUTH NCCL_CREDS \
                     NCCL_CREDENTIALS NCCL_SESSION_COOKIE NCCL_IB_SMKEY RCCL_JWT api-key apiKey wandb.token \
                     NCCL_PAT NCCL_GITHUB_PAT NCCL_SESSION_ID";
        for name in names.split_whitespace() {
            for value in ["FAKE123", "two words", "/slash", "123456x"] {
                assert_eq!(redact_setting(name, value), "***", "{name}={value}");
            }
        }
    }

    #[test]
    fn a_telling_value_is_hidden_under_any_name() {
        for value in [
            "ghp_FAKE123",
            "hf_abcdefghijklmnopqrstuvwxyz",
            "AKIAFAKEFAKEFAKEFAKE",
            "eyJhbGciOiJub25lIn0.e30.x",
            "Bearer FAKE123",
            "Authorization: Basic FAKE123",
            "user=me,password=FAKE123",
            r#"{"user": "me", "token": "FAKE123"}"#,
            "me:FAKE123@db:5432",
            "-----BEGIN EC PRIVATE KEY-----\nFAKE123",
            "q7Zr2mXv9LpT4kWn8BcY3hJd",
            "https://hooks.example.org/T0/q7Zr2mXv9LpT4kWn8BcY3hJd",
        ] {
            assert_eq!(redact_setting("NCCL_PLUGIN_OPTIONS", value), "***", "{value}");
        }
    }

    #[test]
    fn ordinary_settings_and_labels_stay_readable() {
        for line in [
            "NCCL_IB_PKEY=0x8001",
            "NCCL_ALGO=allreduce:ring,tree;broadcast:^pat",
            "NCCL_PAT_ENABLE=1",
            "NCCL_IB_HCA==mlx5_0:1,mlx5_1:1",
            "NCCL_COMM_ID=auth-node:23456",
            "NCCL_MNNVL_UUID=0x1f3a9c0b7d2e4f68",
            "NCCL_PROXY_DUMP_SIGNAL=10",
            "NCCL_NET_BYPASS=always",
            "NCCL_TOPO_FILE=/secrets/q7Zr2mXv9LpT4kWn8BcY3hJd/token.xml",
            "NCCL_PLUGIN_TOKEN_FILE=/run/secrets/token",
            "NCCL_PLUGIN_AUTH_ENABLE=true",
            "NCCL_EP_MAX_TOKENS=4096",
            "NCCL_DEBUG_SUBSYS=INIT,ENV",
            "tokenizer=bpe",
            "pass=2",
            "author=me@example.org",
            "model=Llama3FinetuneSeventyOnHopper",
            "model=hf_llama_70b",
            "commit=9f86d081884c7d659a2feaa0c55ad015a3bf4f1b",
            "image=nvcr.io/pytorch:25.01@sha256:9f86d081884c7d659a2feaa0c55ad015",
        ] {
            let (name, value) = line.split_once('=').unwrap();
            assert!(!is_secret(name, value), "{line}");
            assert_eq!(redact_command(&[line.into()]), [line]);
        }
    }

    #[test]
    fn a_secret_is_hidden_after_a_flag_and_under_a_joined_name() {
        for (name, value, is_hidden) in [
            ("NCCL_ARGS", "--token FAKE10", true),
            ("NCCL_ARGS", "-v --api-key\t'FAKE 10' --fast", true),
            ("NCCL_ARGS", "-password  FAKE10", true),
            ("NCCL_ARGS", r#"["--token", "FAKE10"]"#, true),
            ("NCCL_PASSCODE", "FAKE16", true),
            ("NCCL_DBPASS", "FAKE16", true),
            ("NCCL_USERPWD", "FAKE16", true),
            ("NCCL_ARGS", "--token-file /run/token --auth --max-tokens 4096", false),
        ] {
            assert_eq!(redact_setting(name, value), if is_hidden { "***" } else { value }, "{name}={value}");
        }
        assert_eq!(redact_text("Killed ./run --token FAKE10 -b 8"), "Killed ./run --token *** -b 8");
        assert_eq!(redact_text("argument '--token' found"), "argument '--token' found");
    }

    #[test]
    fn a_command_line_keeps_its_names() {
        let given =
            "sweep|--label|token=a b|--label=api-key=c|--label|rack=7|--password|d|--auth=e|--out|keys/run";
        assert_eq!(
            redact_command(&Vec::from_iter(given.split('|').map(String::from))).join("|"),
            "sweep|--label|token=***|--label=api-key=***|--label|rack=7|--password|***|--auth=***|--out|keys/run"
        );
    }

    #[test]
    fn a_message_keeps_all_but_the_secret() {
        for (text, redacted) in [
            ("unexpected argument 'token=a b' found", "unexpected argument 'token=***' found"),
            ("3 | label = { token = \"a b\", rack = 7", "3 | label = { token = \"***\", rack = 7"),
            ("`token:abc` is not KEY=VALUE", "`token:***` is not KEY=VALUE"),
            ("NCCL_BUFFSIZE: `ghp_FAKE123` is no size", "NCCL_BUFFSIZE: `***` is no size"),
            ("NCCL_X_TOKEN=abc (environment)", "NCCL_X_TOKEN=*** (environment)"),
        ] {
            assert_eq!(redact_text(text), redacted);
        }
        for text in [
            "COLLBENCH_TOKEN: it differs",
            "keys.toml:1234: unknown key `a`",
            "http://auth.example.org:9091/metrics",
            "a value is required for '--label <KEY=VALUE>'",
        ] {
            assert_eq!(redact_text(text), text);
        }
    }
}
