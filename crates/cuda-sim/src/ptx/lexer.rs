//! PTX's tokens, one at a time.

use crate::error::{Code, Error, Result};
use std::fmt::Display;

/// A cursor over the text. A token is a slice of it, and the empty slice is its end.
pub(super) struct Lexer<'a> {
    text: &'a str,
    /// Where `token` ends.
    position: usize,
    token: &'a str,
    /// The line that `token` is on.
    pub line: u32,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let text = text.trim_start_matches('\u{feff}');
        let mut lexer = Lexer { text, position: 0, token: "", line: 1 };
        lexer.next();
        lexer
    }

    pub(super) fn peek(&self) -> &'a str {
        self.token
    }

    pub(super) fn next(&mut self) -> &'a str {
        self.skip_blanks();
        let rest = &self.text[self.position..];
        let token = &rest[..token_length(rest)];
        self.position += token.len();
        std::mem::replace(&mut self.token, token)
    }

    pub(super) fn eat(&mut self, token: &str) -> bool {
        let found = self.token == token;
        if found {
            self.next();
        }
        found
    }

    pub(super) fn expect(&mut self, token: &str) -> Result {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected(format_args!("`{token}`"))) }
    }

    pub(super) fn name(&mut self) -> Result<&'a str> {
        match self.token.bytes().next() {
            Some(b'a'..=b'z' | b'A'..=b'Z' | b'_' | b'$' | b'%') => Ok(self.next()),
            _ => Err(self.unexpected("a name")),
        }
    }

    /// A count or size, which is never large.
    pub(super) fn count(&mut self) -> Result<usize> {
        let count = integer(self.token).and_then(|value| u32::try_from(value).ok());
        let count = count.ok_or_else(|| self.unexpected("a count"))?;
        self.next();
        Ok(count as usize)
    }

    pub(super) fn skip_line(&mut self) {
        let line = self.line;
        while self.line == line && !self.next().is_empty() {}
    }

    pub(super) fn skip_past(&mut self, token: &str) -> Result {
        while !self.token.is_empty() && self.token != token {
            self.next();
        }
        self.expect(token)
    }

    pub(super) fn unexpected(&self, wanted: impl Display) -> Error {
        let found = if self.token.is_empty() { "the end" } else { self.token };
        Code::INVALID_PTX
            .because(format_args!("line {}: expected {wanted}, not {found}", self.line))
    }

    fn skip_blanks(&mut self) {
        loop {
            let rest = &self.text[self.position..];
            let blank = match rest.as_bytes() {
                [byte, ..] if byte.is_ascii_whitespace() => 1,
                [b'/', b'/', ..] => rest.find('\n').unwrap_or(rest.len()),
                [b'/', b'*', ..] => rest.find("*/").map_or(rest.len(), |end| end + 2),
                _ => return,
            };
            self.line += rest[..blank].bytes().filter(|&byte| byte == b'\n').count() as u32;
            self.position += blank;
        }
    }
}

fn token_length(text: &str) -> usize {
    let bytes = text.as_bytes();
    let in_word = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%');
    match bytes.first() {
        None => 0,
        Some(b'"') => text[1..].find('"').map_or(text.len(), |end| end + 2),
        Some(&first) if first == b'.' || in_word(first) => {
            let mut end = 1;
            loop {
                end += match bytes[end..] {
                    // An opcode keeps its modifiers, but `.reg.b32` is two directives.
                    [b'.', ..] if first != b'.' => 1,
                    [b':', b':', ..] => 2,
                    [byte, ..] if in_word(byte) => 1,
                    _ => return end,
                };
            }
        }
        Some(_) => text.chars().next().map_or(0, char::len_utf8),
    }
}

pub(super) fn integer(token: &str) -> Option<u64> {
    let token = token.strip_suffix('U').unwrap_or(token);
    match token.as_bytes() {
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&token[2..], 16).ok(),
        [b'0', b'b' | b'B', ..] => u64::from_str_radix(&token[2..], 2).ok(),
        [b'0', _, ..] => u64::from_str_radix(token, 8).ok(),
        _ => token.parse().ok(),
    }
}
