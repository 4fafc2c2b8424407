//! The XML reader behind this crate's formats, for files of the same family such as NCCL's graph
//! files. It takes any common encoding, keeps to the crate's limits, knows each element's line,
//! and never expands a declared entity.

use std::str::FromStr;

use quick_xml::{
    Reader,
    escape::{EscapeError, unescape},
    events::{BytesStart, Event},
};

use super::{MAX_DEPTH, MAX_DEVICES, text, too_many_devices};
use crate::Error;

const MAX_ATTRIBUTES: usize = 64;

/// An element, with what is in it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Element {
    /// Its tag.
    pub name: String,
    /// The line that it starts on, counted from 1.
    pub line: usize,
    /// The elements inside it.
    pub children: Vec<Element>,
    attributes: Vec<(String, String)>,
    pub(super) text: String,
}

/// What is wrong in a text, and where.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    line: usize,
    cause: String,
}

impl Fault {
    pub(super) fn new(line: usize, cause: impl Into<String>) -> Self {
        Self { line, cause: cause.into() }
    }

    /// The error for this fault in the file of that name.
    pub fn in_file(self, name: &str) -> Error {
        // The cause may quote the file, and is bound for a terminal.
        let printable = self.cause.chars().map(|c| if c.is_control() { ' ' } else { c });
        Error::Parse { file: name.into(), line: self.line, cause: printable.take(300).collect() }
    }
}

impl Element {
    /// An attribute's text.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// An attribute's value, or `None` if it is absent or blank. `what` says what it should be.
    pub fn value<T>(
        &self,
        name: &str,
        what: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Fault> {
        let Some(text) = self.get(name).map(str::trim).filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        let wrong =
            || self.fault(format!("{name}=\"{text:.40}\" in <{}> is not {what}", self.name));
        parse(text).map(Some).ok_or_else(wrong)
    }

    /// An attribute as a decimal number.
    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, Fault> {
        self.value(name, "a valid number", |text| text.parse().ok())
    }

    /// An attribute as a hexadecimal number, with or without `0x`.
    pub fn hex<T: TryFrom<u64>>(&self, name: &str) -> Result<Option<T>, Fault> {
        self.value(name, "a valid hexadecimal number", |text| hex(text)?.try_into().ok())
    }

    /// The fault of lacking an attribute.
    pub fn lacks(&self, name: &str) -> Fault {
        self.fault(format!("<{}> has no {name}", self.name))
    }

    /// A fault at this element.
    pub fn fault(&self, cause: impl Into<String>) -> Fault {
        Fault::new(self.line, cause)
    }

    /// The children with this tag.
    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Element> {
        self.children.iter().filter(move |child| child.name == name)
    }
}

pub(crate) fn hex(text: &str) -> Option<u64> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    u64::from_str_radix(digits, 16).ok()
}

/// Reads a document's root element.
pub fn parse(bytes: &[u8]) -> Result<Element, Fault> {
    parse_text(&text::decode(bytes)?)
}

/// Text made safe for an attribute's value or an element's content.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '"' => escaped.push_str("&quot;"),
            '\'' => escaped.push_str("&#39;"),
            '\t' | '\n' | '\r' => escaped.push_str(&format!("&#{};", c as u32)),
            // XML has no way to write these.
            '\0'..='\u{1f}' | '\u{fffe}' | '\u{ffff}' => escaped.push(char::REPLACEMENT_CHARACTER),
            c => escaped.push(c),
        }
    }
    escaped
}

pub(super) fn parse_text(text: &str) -> Result<Element, Fault> {
    let start = text::markup_start(text).unwrap_or(0);
    let mut reader = Reader::from_str(&text[start..]);
    reader.config_mut().allow_dangling_amp = true;
    let mut lines = Lines { text: text.as_bytes(), offset: 0, line: 1 };
    let mut open: Vec<Element> = Vec::new();
    let mut root: Option<Element> = None;
    let mut devices = 0;
    loop {
        let line = lines.at(start + reader.buffer_position() as usize);
        let event = match reader.read_event() {
            Ok(event) => event,
            Err(error) => {
                // What follows the document, a shell prompt perhaps, need not be XML.
                return root.ok_or_else(|| Fault::new(line, broken(&error, open.last())));
            }
        };
        let closed = match &event {
            Event::Start(tag) | Event::Empty(tag) => {
                if let Some(root) = &root {
                    if tag.name().0 == root.name {
                        let cause = format!("a second <{:.40}>; give one a file", root.name);
                        return Err(Fault::new(line, cause));
                    }
                    continue;
                }
                if open.len() == MAX_DEPTH {
                    let cause =
                        format!("elements nest deeper than {MAX_DEPTH}, which is the limit");
                    return Err(Fault::new(line, cause));
                }
                let element = element(tag, line)?;
                devices += usize::from(is_device(&element, open.last()));
                if devices > MAX_DEVICES {
                    return Err(too_many_devices(line));
                }
                open.push(element);
                matches!(event, Event::Empty(_))
            }
            Event::End(_) => true,
            Event::Text(content) => {
                if let Some(parent) = open.last_mut().filter(|_| !content.trim().is_empty()) {
                    parent.text.push_str(content);
                }
                false
            }
            Event::Eof => {
                return root.ok_or_else(|| match open.last() {
                    Some(Element { name, line: opened, .. }) => Fault::new(
                        line,
                        format!("the file ends inside the <{name:.40}> of line {opened}"),
                    ),
                    None => Fault::new(line, "the file holds no XML element"),
                });
            }
            _ => false,
        };
        if closed && let Some(element) = open.pop() {
            match open.last_mut() {
                Some(parent) => parent.children.push(element),
                None => root = Some(element),
            }
        }
    }
}

/// The cause of a parser's error, which keeps its own account one level down.
fn broken(error: &quick_xml::Error, innermost: Option<&Element>) -> String {
    use quick_xml::errors::IllFormedError::MismatchedEndTag;
    match (error, innermost) {
        (quick_xml::Error::IllFormed(MismatchedEndTag { found, .. }), Some(open)) => {
            format!(
                "</{found:.40}> comes while the <{:.40}> of line {} is open",
                open.name, open.line
            )
        }
        _ => {
            let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| {
                error.source()
            });
            format!("broken XML: {:.200}", causes.last().unwrap_or(error).to_string())
        }
    }
}

/// Devices are counted as they go by, so that a file with too many is refused at once.
fn is_device(element: &Element, parent: Option<&Element>) -> bool {
    let parent = parent.map_or("", |parent| parent.name.as_str());
    match element.name.as_str() {
        "cpu" | "pci" => true,
        "net" => parent == "nic",
        "object" => matches!(element.get("type"), Some("PCIDev" | "Bridge" | "NUMANode")),
        _ => false,
    }
}

fn element(tag: &BytesStart, line: usize) -> Result<Element, Fault> {
    let name = tag.name().0.to_owned();
    let fault = |cause: String| Fault::new(line, format!("in <{name:.40}>: {cause}"));
    let mut attributes = Vec::new();
    for attribute in tag.attributes() {
        let attribute = attribute.map_err(|error| fault(format!("broken attribute, {error}")))?;
        if attributes.len() == MAX_ATTRIBUTES {
            return Err(fault(format!(
                "more than {MAX_ATTRIBUTES} attributes, which is the limit"
            )));
        }
        let value = match unescape(&attribute.value) {
            Ok(value) => value.into_owned(),
            Err(EscapeError::UnrecognizedEntity(_, entity)) => {
                return Err(fault(format!("the entity &{entity:.40}; is not expanded")));
            }
            // NCCL writes an ampersand in a name as it is.
            Err(_) => attribute.value.to_string(),
        };
        attributes.push((attribute.key.0.to_owned(), value));
    }
    Ok(Element { name, line, children: vec![], attributes, text: String::new() })
}

/// Turns offsets that only grow into line numbers.
struct Lines<'a> {
    text: &'a [u8],
    offset: usize,
    line: usize,
}

impl Lines<'_> {
    fn at(&mut self, offset: usize) -> usize {
        let passed = self.text.get(self.offset..offset).unwrap_or_default();
        self.line += passed.iter().filter(|&&byte| byte == b'\n').count();
        self.offset += passed.len();
        self.line
    }
}
