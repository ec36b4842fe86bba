//! Enums whose values have a spelling, and the one lenient way of reading them.

/// Declares an enum with `ALL`, `name`, `Display`, `FromStr` and serde by name. The first spelling of a
/// value is the one written; the others are also read.
#[macro_export]
macro_rules! named_enum {
    (
        $(#[$meta:meta])*
        $vis:vis enum $type:ident as $what:literal {
            $($(#[$value_meta:meta])* $value:ident = $name:literal $(| $alias:literal)*,)+
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $vis enum $type {
            $($(#[$value_meta])* $value,)+
        }

        impl $type {
            /// Every value, in the order of declaration.
            #[allow(dead_code, reason = "some enums are never listed")]
            pub const ALL: &[Self] = &[$(Self::$value),+];

            /// The spelling used in flags, columns and labels.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$value => $name,)+
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.pad(self.name())
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                $crate::collective::names::find($what, text, &[$((Self::$value, &[$name $(, $alias)*])),+])
            }
        }

        $crate::serde_as_text!($type);
    };
}

/// Serialises a type by its `Display`, and deserialises it by its `FromStr`.
#[macro_export]
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

use crate::{Error, Result};

/// A name without what does not tell names apart: case, `_`, `-` and surrounding space.
pub fn fold(name: &str) -> String {
    name.trim().chars().filter(|c| !matches!(c, '_' | '-')).flat_map(char::to_lowercase).collect()
}

/// The candidate that `text` is most likely a misspelling of.
pub fn nearest<'a>(text: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let text = fold(text);
    let length = text.chars().count();
    let most_edits = (length / 3).max(1);
    candidates
        .into_iter()
        // The distance takes long to find, and is at least the difference in length.
        .filter(|candidate| length <= candidate.len() + most_edits)
        .map(|candidate| (strsim::damerau_levenshtein(&text, &fold(candidate)), candidate))
        .filter(|&(distance, _)| distance <= most_edits)
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, candidate)| candidate)
}

/// `1 cell`, `2 cells`.
pub fn counted(count: impl std::fmt::Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// The value that `text` spells. The error offers the nearest spelling, and lists the values.
pub fn find<T: Copy>(what: &str, text: &str, spellings: &[(T, &[&str])]) -> Result<T> {
    // Folding allocates, and a large table has a million names that need none.
    let exact = spellings.iter().find(|(_, names)| names.contains(&text));
    let folded = || {
        let text = fold(text);
        spellings.iter().find(|(_, names)| names.iter().any(|name| fold(name) == text))
    };
    if let Some((value, _)) = exact.or_else(folded) {
        return Ok(*value);
    }
    let hint = nearest(text, spellings.iter().flat_map(|(_, names)| names.iter().copied()))
        .map_or(String::new(), |name| format!(" Did you mean `{name}`?"));
    let known: Vec<&str> = spellings.iter().map(|(_, names)| names[0]).collect();
    Err(Error::Invalid(format!("unknown {what} `{}`.{hint} Known: {}", text.trim(), known.join(", "))))
}

#[cfg(test)]
mod tests {
    use crate::collective::{Algorithm, Collective, DataType};

    #[test]
    fn names_ignore_case_and_separators() {
        assert_eq!(" All_Reduce ".parse(), Ok(Collective::AllReduce));
        assert_eq!("CollNet_Direct".parse(), Ok(Algorithm::CollNetDirect));
        assert_eq!("bfloat16".parse(), Ok(DataType::Bf16));
    }

    #[test]
    fn a_misspelling_gets_the_nearest_name() {
        let message = "flaot".parse::<DataType>().unwrap_err().to_string();
        assert!(message.contains("`flaot`") && message.contains("Did you mean `float`?"), "{message}");
        for unlike in ["quaternion", "池钩亢垛"] {
            assert!(!unlike.parse::<DataType>().unwrap_err().to_string().contains("Did you mean"));
        }
    }
}
