//! Pieces of HTML. Each function takes plain text, and escapes it.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

/// Rows of a table that show before it is cut short.
const MOST_ROWS: usize = 200;

pub fn escape(text: &str) -> String {
    quick_xml::escape::escape(text).into()
}

/// A sentence, in which backticks mark code.
pub fn sentence(text: &str) -> String {
    let part =
        |(index, part)| if index % 2 == 1 { format!("<code>{}</code>", escape(part)) } else { escape(part) };
    text.split('`').enumerate().map(part).collect()
}

pub fn paragraph(class: &str, text: &str) -> String {
    format!(r#"<p class="{class}">{}</p>"#, sentence(text))
}

pub fn list(items: &[String]) -> String {
    let items: String = items.iter().map(|item| format!("<li>{}</li>", sentence(item))).collect();
    if items.is_empty() { items } else { format!(r#"<ul class="notes">{items}</ul>"#) }
}

/// A heading that starts with `>` is that of a column of numbers. Nothing if there is no row.
pub fn table(caption: &str, headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let line = |tag: &str, fields: &[String]| -> String {
        let field = |(text, heading): (&String, &&str)| {
            let class = if heading.starts_with('>') { r#" class="number""# } else { "" };
            format!("<{tag}{class}>{}</{tag}>", escape(text))
        };
        format!("<tr>{}</tr>", fields.iter().zip(headings).map(field).collect::<String>())
    };
    let mut rows = rows.into_iter();
    let body: String = rows.by_ref().take(MOST_ROWS).map(|fields| line("td", &fields)).collect();
    if body.is_empty() {
        return body;
    }
    let head = line(
        "th",
        &Vec::from_iter(headings.iter().map(|heading| heading.trim_start_matches('>').to_owned())),
    );
    let title = if caption.is_empty() { String::new() } else { format!("<h3>{}</h3>", escape(caption)) };
    let rest = match rows.count() {
        0 => String::new(),
        more => paragraph("hint", &format!("{more} more lines are not shown.")),
    };
    format!(
        r#"{title}<div class="scroll" tabindex="0"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>{rest}"#
    )
}

/// Writes JSON in which no name can end the script that holds it.
pub fn write_json(file: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    struct InScript;
    impl Formatter for InScript {
        fn write_string_fragment<W: Write + ?Sized>(&mut self, file: &mut W, text: &str) -> io::Result<()> {
            file.write_all(text.replace('<', "\\u003c").as_bytes())
        }
    }
    Ok(value.serialize(&mut Serializer::with_formatter(file, InScript))?)
}
