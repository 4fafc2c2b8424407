//! From PTX text to a [`Program`]: parse, allocate registers, lay out, decode.

pub(crate) mod image;
mod lexer;
mod link;
mod parser;
mod registers;
pub(crate) mod syntax;

pub(crate) use link::{Callee, Frame, Globals, Kernel, Program, Symbols, link};
pub(crate) use parser::parse;
