//! The instruction set. Each statement is decoded once, into a closure over all lanes of a warp.

mod control;
mod convert;
mod decoder;
mod float;
pub(crate) mod format;
mod integer;
mod lanes;
mod logic;
mod memory;
pub(crate) mod types;
mod warp;

pub(crate) use decoder::{Constants, Scope};
pub(crate) use lanes::{ALL, Flag, LANES, Lanes, Mask, RESERVED, Registers, Row, Source, lanes_of};

use crate::error::{Result, bail};
use crate::ptx::syntax::{Statement, TAKE_RESULTS};
use decoder::Decoder;
use types::Type;

pub(crate) struct Instruction {
    pub guard: Flag,
    pub op: Op,
}

type Action<T = ()> = Box<dyn Fn(&mut Lanes) -> Result<T> + Send + Sync>;

/// An instruction, as far as the scheduling of a warp cares.
pub(crate) enum Op {
    Compute(Action),
    Branch(u32),
    /// Gives each lane the address at which it goes on.
    Jump(Action<Row>),
    /// Runs once all the lanes that `members` names have arrived.
    Together {
        members: Source,
        action: Action,
    },
    /// `bar.warp.sync`, which the members may reach at different addresses.
    WarpBarrier {
        members: Source,
    },
    Barrier(Box<Barrier>),
    Exit,
}

pub(crate) struct Barrier {
    pub id: Source,
    /// Unless given, all the threads of the block that have not exited.
    pub threads: Option<Source>,
    /// False for `bar.arrive`.
    pub waits: bool,
    pub reduction: Option<Reduction>,
}

/// What `bar.red` reads, and where it puts the outcome.
#[derive(Clone, Copy)]
pub(crate) enum Reduction {
    Count { vote: Flag, register: u32 },
    All { vote: Flag, predicate: u32 },
    Any { vote: Flag, predicate: u32 },
}

pub(crate) fn decode(
    statement: &Statement,
    scope: &Scope,
    constants: &mut Constants,
) -> Result<Instruction> {
    let decoder = &mut Decoder::new(statement, scope, constants);
    let instruction = operation(statement.mnemonic(), decoder).and_then(|op| decoder.finish(op));
    instruction.map_err(|e| e.within(format_args!("line {}: {}", statement.line, statement.opcode)))
}

fn operation(mnemonic: &str, d: &mut Decoder) -> Result<Op> {
    let is_float = matches!(d.last_type(), Some(Type::Float(_) | Type::Packed(_)));
    match mnemonic {
        "add" | "sub" | "mul" | "mad" | "fma" | "div" | "abs" | "neg" | "min" | "max" | "rcp"
        | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "copysign"
            if is_float =>
        {
            float::arithmetic(mnemonic, d)
        }
        "add" | "sub" | "mul" | "mad" | "addc" | "subc" | "madc" | "div" | "rem" | "abs"
        | "neg" | "min" | "max" => integer::arithmetic(mnemonic, d),
        "shl" | "shr" | "shf" | "popc" | "clz" | "brev" | "bfind" | "bfe" | "bfi" | "prmt"
        | "lop3" => integer::bits(mnemonic, d),
        "and" | "or" | "xor" | "not" | "cnot" => logic::bitwise(mnemonic, d),
        "setp" | "set" => logic::compare(mnemonic, d),
        "selp" => logic::select(d),
        "testp" => float::classify(d),
        "mov" => convert::mov(d),
        "cvt" => convert::cvt(d),
        "cvta" | "isspacep" => convert::address(mnemonic, d),
        "ld" | "ldu" => memory::load(d),
        "st" => memory::store(d),
        "atom" | "red" => memory::atomic(mnemonic, d),
        "fence" | "membar" => memory::fence(d),
        "shfl" | "vote" | "match" | "redux" | "activemask" => warp::exchange(mnemonic, d),
        "bar" | "barrier" => warp::barrier(d),
        "bra" | "brx" | "call" | TAKE_RESULTS | "ret" | "exit" | "trap" | "nanosleep"
        | "prefetch" | "griddepcontrol" => control::flow(mnemonic, d),
        _ => bail!(INVALID_PTX, "unknown opcode"),
    }
}

/// An instruction that cannot fail.
fn compute(action: impl Fn(&mut Lanes) + Send + Sync + 'static) -> Result<Op> {
    Ok(Op::Compute(Box::new(move |lanes| {
        action(lanes);
        Ok(())
    })))
}
