//! Taking a statement apart. Whatever an opcode's decoder leaves untaken is an error.

use super::format::Format;
use super::lanes::{Flag, LANES, Row, SINK, Source};
use super::types::{Int, Type};
use super::{Instruction, Op, compute};
use crate::error::{Code, Result, bail, ensure};
use crate::ptx::syntax::{Function, Operand, Statement};
use crate::ptx::{Callee, Symbols};
use rustc_hash::FxHashMap;

/// The function that a statement is in, as it was laid out.
pub(crate) struct Scope<'a> {
    pub function: &'a Function<'a>,
    pub place: &'a Callee,
    /// The address of each of the function's variables.
    pub variables: &'a [u64],
    pub symbols: &'a Symbols<'a>,
}

/// A module's immediates, each spread over a row so that it reads like a register.
#[derive(Default)]
pub(crate) struct Constants {
    pub rows: Vec<Row>,
    indices: FxHashMap<u64, u32>,
}

pub(super) struct Decoder<'a> {
    pub scope: &'a Scope<'a>,
    statement: &'a Statement<'a>,
    modifiers: Vec<&'a str>,
    operands: &'a [Operand<'a>],
    /// The format in which a floating-point immediate is meant.
    immediates: Option<Type>,
    constants: &'a mut Constants,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(
        statement: &'a Statement<'a>,
        scope: &'a Scope<'a>,
        constants: &'a mut Constants,
    ) -> Self {
        let modifiers: Vec<_> = statement.opcode.split('.').skip(1).collect();
        let immediates = modifiers.iter().rev().find_map(|name| Type::named(name));
        Decoder {
            scope,
            statement,
            modifiers,
            operands: &statement.operands,
            immediates,
            constants,
        }
    }

    pub(super) fn finish(&mut self, op: Op) -> Result<Instruction> {
        ensure!(self.modifiers.is_empty(), INVALID_PTX, "unknown modifier .{}", self.modifiers[0]);
        ensure!(self.operands.is_empty(), INVALID_PTX, "too many operands");
        let guard = self.statement.guard.as_ref().map(|guard| self.flag_of(guard));
        Ok(Instruction { guard: guard.unwrap_or(Ok(Flag::constant(true)))?, op })
    }

    pub(super) fn last_type(&self) -> Option<Type> {
        self.immediates
    }

    /// Takes the first modifier that `meaning` knows.
    pub(super) fn modifier<T>(&mut self, meaning: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let mut meanings = self.modifiers.iter().enumerate();
        let (index, found) = meanings.find_map(|(index, name)| Some((index, meaning(name)?)))?;
        self.modifiers.remove(index);
        Some(found)
    }

    pub(super) fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.modifier(|name| names.contains(&name).then_some(name))
    }

    pub(super) fn require(&mut self, names: &[&str]) -> Result<&'a str> {
        let missing = || Code::INVALID_PTX.because(format_args!("needs .{}", names.join(" or .")));
        self.one_of(names).ok_or_else(missing)
    }

    pub(super) fn has(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    pub(super) fn ty(&mut self) -> Result<Type> {
        self.modifier(Type::named).ok_or_else(|| Code::INVALID_PTX.because("unknown type"))
    }

    pub(super) fn int(&mut self) -> Result<Int> {
        match self.ty()? {
            Type::Int(int) => Ok(int),
            _ => bail!(INVALID_PTX, "needs an integer type"),
        }
    }

    pub(super) fn upcoming(&self) -> &'a [Operand<'a>] {
        self.operands
    }

    pub(super) fn operand(&mut self) -> Result<&'a Operand<'a>> {
        self.operands.split_off_first().ok_or_else(|| Code::INVALID_PTX.because("too few operands"))
    }

    /// The members of a vector, or a scalar alone.
    pub(super) fn list(&mut self) -> Result<&'a [Operand<'a>]> {
        Ok(match self.operand()? {
            Operand::List(items) => items,
            single => std::slice::from_ref(single),
        })
    }

    /// `d|p`, or `d` alone.
    pub(super) fn pair(&mut self) -> Result<(&'a Operand<'a>, u32)> {
        match self.operand()? {
            Operand::Pair(pair) => Ok((&pair[0], self.predicate_of(&pair[1])?)),
            single => Ok((single, SINK)),
        }
    }

    pub(super) fn register(&mut self) -> Result<u32> {
        self.operand().and_then(|operand| self.register_of(operand))
    }

    pub(super) fn predicate(&mut self) -> Result<u32> {
        self.operand().and_then(|operand| self.predicate_of(operand))
    }

    pub(super) fn source(&mut self) -> Result<Source> {
        self.operand().and_then(|operand| self.source_of(operand))
    }

    pub(super) fn flag(&mut self) -> Result<Flag> {
        self.operand().and_then(|operand| self.flag_of(operand))
    }

    pub(super) fn register_of(&self, operand: &Operand) -> Result<u32> {
        match operand {
            Operand::Register(index) => Ok(self.scope.place.base.registers + 1 + index),
            Operand::List(items) if items.len() == 1 => self.register_of(&items[0]),
            Operand::Nothing => Ok(SINK),
            _ => bail!(INVALID_PTX, "expected a register, not {operand:?}"),
        }
    }

    pub(super) fn predicate_of(&self, operand: &Operand) -> Result<u32> {
        match operand {
            Operand::Predicate(index) => Ok(self.scope.place.base.predicates + index),
            Operand::Nothing => Ok(SINK),
            _ => bail!(INVALID_PTX, "expected a predicate, not {operand:?}"),
        }
    }

    fn flag_of(&self, operand: &Operand) -> Result<Flag> {
        match operand {
            Operand::Integer(value) => Ok(Flag::constant(*value != 0)),
            Operand::Not(inner) => self.flag_of(inner).map(|f| Flag { invert: !f.invert, ..f }),
            _ => Ok(Flag { predicate: self.predicate_of(operand)?, invert: 0 }),
        }
    }

    pub(super) fn source_of(&mut self, operand: &Operand) -> Result<Source> {
        if let Operand::Register(_) | Operand::List(_) = operand {
            return self.register_of(operand).map(Source::Register);
        }
        let value = self.immediate(operand)?;
        let Constants { rows, indices } = &mut *self.constants;
        Ok(Source::Constant(*indices.entry(value).or_insert_with(|| {
            rows.push([value; LANES]);
            rows.len() as u32 - 1
        })))
    }

    pub(super) fn immediate(&self, operand: &Operand) -> Result<u64> {
        Ok(match (operand, self.immediates) {
            (Operand::Integer(value), _) => *value,
            (Operand::Single(bits), Some(Type::Float(Format::F64))) => {
                f64::from(f32::from_bits(*bits)).to_bits()
            }
            (Operand::Single(bits), _) => (*bits).into(),
            (Operand::Double(value), Some(Type::Float(Format::F32))) => {
                (*value as f32).to_bits().into()
            }
            (Operand::Double(value), _) => value.to_bits(),
            (Operand::Variable(index), _) => self.scope.variables[*index],
            (Operand::Offset(base, offset), _) => self.immediate(base)?.wrapping_add(*offset),
            (Operand::Name(name), _) => match self.scope.symbols.addresses.get(name) {
                Some(address) => *address,
                None => bail!(INVALID_PTX, "unknown name {name}"),
            },
            _ => bail!(INVALID_PTX, "expected a value, not {operand:?}"),
        })
    }

    /// The usual shape: a destination that is `f` of `N` sources, lane by lane.
    pub(super) fn map<const N: usize>(
        &mut self,
        f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Result<Op> {
        let destination = self.register()?;
        let mut sources = [Source::Register(SINK); N];
        for source in &mut sources {
            *source = self.source()?;
        }
        compute(move |lanes| {
            let rows = sources.map(|source| lanes.row(source));
            let values = lanes.each(|lane| f(std::array::from_fn(|index| rows[index][lane])));
            lanes.set(destination, &values);
        })
    }
}
