//! From bytes, as editors and terminals leave them, to clean text with the same line numbers.

use super::{Fault, MAX_FILE_BYTES};

pub(super) fn decode(bytes: &[u8]) -> Result<String, Fault> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Fault::new(1, "the file is larger than 16 MiB, which is the limit"));
    }
    let text = match bytes {
        [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4, ..] => {
            return Err(Fault::new(1, "the file is compressed; unpack it first"));
        }
        [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => utf16(bytes, u16::from_be_bytes),
        _ => match std::str::from_utf8(bytes) {
            Ok(text) => text.to_owned(),
            // A stray byte is most likely Latin-1; the rest may still be UTF-8.
            Err(_) => (bytes.utf8_chunks())
                .flat_map(|chunk| {
                    chunk.valid().chars().chain(chunk.invalid().iter().map(|&byte| byte.into()))
                })
                .collect(),
        },
    };
    let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\0', '\u{1a}']);
    let mut text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    if let Some(at) = text.find('\0') {
        let line = text[..at].matches('\n').count() + 1;
        return Err(Fault::new(line, "the file holds binary data, not text"));
    }
    if text.contains('\u{1b}') {
        text = without_escapes(&text);
    }
    Ok(text)
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let units = bytes.as_chunks().0.iter().map(|&pair| unit(pair));
    char::decode_utf16(units).map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

/// Drops a terminal's colour and cursor codes.
fn without_escapes(text: &str) -> String {
    let mut pieces = text.split('\u{1b}');
    let mut clean = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let rest = match piece.strip_prefix('[') {
            Some(code) => code.trim_start_matches(|c| (' '..='?').contains(&c)),
            None => piece.strip_prefix('(').unwrap_or(piece),
        };
        clean.push_str(rest.strip_prefix(|c| ('@'..='~').contains(&c)).unwrap_or(rest));
    }
    clean
}

/// Where the first line that opens with a tag begins, past any shell prompt or code fence.
pub(super) fn markup_start(text: &str) -> Option<usize> {
    let mut offset = 0;
    for line in text.split_inclusive('\n') {
        let rest = line.trim_start();
        let tag = rest.strip_prefix('<');
        if tag.is_some_and(|tag| tag.starts_with(|c: char| c.is_alphabetic() || "?!".contains(c))) {
            return Some(offset + line.len() - rest.len());
        }
        offset += line.len();
    }
    None
}
