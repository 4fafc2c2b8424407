//! A parsed PTX module, with the names inside each function resolved.

use crate::isa::types::Space;

#[derive(Default)]
pub(crate) struct Module<'a> {
    /// The ISA version times ten: 82 for 8.2.
    pub version: u32,
    /// The `sm_` number.
    pub target: u32,
    pub variables: Vec<Variable<'a>>,
    pub functions: Vec<Function<'a>>,
}

#[derive(Default)]
pub(crate) struct Function<'a> {
    pub name: &'a str,
    pub is_kernel: bool,
    /// Parameters and results are indices into `variables`.
    pub parameters: Vec<usize>,
    pub results: Vec<usize>,
    pub variables: Vec<Variable<'a>>,
    pub registers: u32,
    pub predicates: u32,
    /// Each thread's private memory: local variables, and the arguments of calls.
    pub frame_bytes: usize,
    pub max_threads: Option<usize>,
    pub statements: Vec<Statement<'a>>,
}

pub(crate) struct Variable<'a> {
    pub name: &'a str,
    pub space: Space,
    pub align: usize,
    pub element_bytes: usize,
    /// Zero for the dynamic shared array.
    pub bytes: usize,
    /// Its place in the function's frame, if it lives there.
    pub frame_offset: Option<usize>,
    pub initial: Vec<Operand<'a>>,
}

pub(crate) struct Statement<'a> {
    pub line: u32,
    pub guard: Option<Operand<'a>>,
    /// With its modifiers: `ld.global.u32`.
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

/// The statement that the parser puts after a call, to take its results.
pub(crate) const TAKE_RESULTS: &str = "<results>";

impl Statement<'_> {
    pub(crate) fn mnemonic(&self) -> &str {
        self.opcode.split('.').next().unwrap_or_default()
    }

    /// Whether the first operand is written rather than read.
    pub(crate) fn has_destination(&self) -> bool {
        match self.mnemonic() {
            "bar" | "barrier" => self.opcode.contains(".red"),
            "brx" | "call" | "nanosleep" => false,
            _ => !matches!(self.operands.first(), Some(Operand::Offset(..)) | None),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Operand<'a> {
    Register(u32),
    Predicate(u32),
    /// `!p`
    Not(Box<Operand<'a>>),
    Integer(u64),
    Single(u32),
    Double(f64),
    /// One of the function's variables.
    Variable(usize),
    /// A special register, or something declared in the module.
    Name(&'a str),
    /// `[base+offset]`, or `name+offset`.
    Offset(Box<Operand<'a>>, u64),
    /// `{a, b}` or `(a, b)`
    List(Vec<Operand<'a>>),
    /// `d|p`
    Pair(Box<[Operand<'a>; 2]>),
    /// The index of a statement.
    Label(usize),
    /// `_`, and a call's prototype.
    Nothing,
}

impl<'a> Operand<'a> {
    /// Calls `visit` on each operand that holds no other.
    pub(crate) fn leaves(&mut self, visit: &mut dyn FnMut(&mut Operand<'a>)) {
        match self {
            Operand::Not(inner) | Operand::Offset(inner, _) => inner.leaves(visit),
            Operand::List(items) => items.iter_mut().for_each(|item| item.leaves(visit)),
            Operand::Pair(items) => items.iter_mut().for_each(|item| item.leaves(visit)),
            leaf => visit(leaf),
        }
    }
}
