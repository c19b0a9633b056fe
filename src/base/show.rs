//! Bytes and outside text, made fit to stand in a name or a message.

const EXCERPT_BYTES: usize = 80;

pub fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect()
}

/// The start of a text, with nothing escaped.
pub fn excerpt(text: &str) -> String {
    let end = text.floor_char_boundary(EXCERPT_BYTES);
    format!("{}{}", &text[..end], if end < text.len() { "..." } else { "" })
}

/// The start of a text, escaped and in quotes. A precision would not do: `{:.80?}` cuts nothing.
pub fn quoted(text: &str) -> String {
    format!("{:?}", excerpt(text))
}

/// The first `limit` characters, with those that a terminal would not show escaped.
pub fn one_line(text: &str, limit: usize) -> String {
    let mut shown = String::new();
    let mut characters = text.chars();
    for character in characters.by_ref().take(limit) {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    if characters.next().is_some() {
        shown.push('…');
    }
    shown
}

#[test]
fn text_is_shown_short_and_printable() {
    assert_eq!(one_line("é\u{1b}\"\nabc", 4), "é\\u{1b}\"\\n…");
    assert_eq!(quoted(&format!("\n{}", "é".repeat(999))), format!("\"\\n{}...\"", "é".repeat(39)));
    assert_eq!(hex(&[0, 0x1f, 0xa0]), "001fa0");
}
