//! Gives every function, register and variable of a module its place, then decodes it.
//!
//! There is no recursion, so there is no stack: a function's registers and frame lie above those
//! of all its callers.

use super::registers;
use super::syntax::{Function, Module, Operand, Variable};
use crate::error::{Result, bail, ensure};
use crate::isa::types::{Space, window};
use crate::isa::{self, Constants, Instruction, Row};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::Arc;

/// A module, ready to run.
pub(crate) struct Program {
    pub instructions: Vec<Instruction>,
    /// The line of PTX that each instruction came from.
    pub lines: Vec<u32>,
    pub constants: Vec<Row>,
    pub kernels: Vec<Kernel>,
    pub version: u32,
    pub target: u32,
}

pub(crate) struct Kernel {
    pub name: String,
    pub entry: u32,
    /// Where each parameter lies among the kernel's parameter bytes.
    pub parameters: Vec<Range<usize>>,
    pub max_threads: Option<usize>,
    pub shared_bytes: usize,
    /// What a thread needs, along its deepest chain of calls.
    pub needs: Frame,
}

impl Kernel {
    pub(crate) fn parameter_bytes(&self) -> usize {
        self.parameters.last().map_or(0, |last| last.end)
    }
}

/// Amounts of, or positions in, a thread's three kinds of private storage.
#[derive(Clone, Copy, Default)]
pub(crate) struct Frame {
    pub registers: u32,
    pub predicates: u32,
    pub local_bytes: usize,
}

impl Frame {
    fn max(self, other: Frame) -> Frame {
        Frame {
            registers: self.registers.max(other.registers),
            predicates: self.predicates.max(other.predicates),
            local_bytes: self.local_bytes.max(other.local_bytes),
        }
    }

    /// What follows `function`, when it starts here. Its first register is its return address.
    fn after(self, function: &Function) -> Frame {
        Frame {
            registers: self.registers + 1 + function.registers,
            predicates: self.predicates + function.predicates,
            local_bytes: (self.local_bytes + function.frame_bytes).next_multiple_of(16),
        }
    }
}

/// What a call needs to know of a function.
#[derive(Clone, Default)]
pub(crate) struct Callee {
    pub entry: u32,
    pub base: Frame,
    /// Ranges of local memory.
    pub parameters: Vec<Range<usize>>,
}

/// What the module's names stand for.
pub(crate) struct Symbols<'a> {
    pub addresses: FxHashMap<&'a str, u64>,
    pub callees: Arc<[Callee]>,
}

/// Where the module's variables in device memory go.
pub(crate) trait Globals {
    fn allocate(&mut self, name: &str, bytes: usize) -> Result<u64>;
    fn initialise(&mut self, address: u64, contents: &[u8]) -> Result;
}

pub(crate) fn link(mut module: Module, globals: &mut dyn Globals) -> Result<Program> {
    module.functions.iter_mut().for_each(registers::allocate);
    let mut addresses = FxHashMap::default();
    for (index, function) in module.functions.iter().enumerate() {
        addresses.insert(function.name, window::FUNCTION + index as u64);
    }
    let calls = call_graph(&mut module, &addresses);
    let order = callees_first(&module.functions, &calls)?;
    let mut shared_bytes = 0;
    for variable in &module.variables {
        let address = match variable.space {
            Space::Shared => place_shared(variable, &mut shared_bytes),
            _ => globals.allocate(variable.name, variable.bytes)?,
        };
        addresses.insert(variable.name, address);
    }
    for variable in module.variables.iter().filter(|variable| variable.space != Space::Shared) {
        globals.initialise(addresses[variable.name], &contents(variable, &addresses)?)?;
    }

    let functions = &module.functions;
    let callees = place_functions(functions, &calls, &order);
    let symbols = Symbols { addresses, callees: callees.into() };
    let mut needs = vec![Frame::default(); functions.len()];
    let (mut instructions, mut lines, mut kernels) = (Vec::new(), Vec::new(), Vec::new());
    let mut constants = Constants::default();
    for &index in &order {
        let (function, place) = (&functions[index], &symbols.callees[index]);
        let own = place.base.after(function);
        needs[index] = calls[index].iter().fold(own, |most, &callee| most.max(needs[callee]));

        let (mut own_shared_bytes, mut parameters) = (shared_bytes, Vec::<Range<usize>>::new());
        let address = |variable: &Variable| match variable.frame_offset {
            Some(offset) => window::LOCAL + (place.base.local_bytes + offset) as u64,
            None if variable.space == Space::Shared => {
                place_shared(variable, &mut own_shared_bytes)
            }
            None => {
                let start = parameters.last().map_or(0, |p| p.end).next_multiple_of(variable.align);
                parameters.push(start..start + variable.bytes);
                window::PARAM + start as u64
            }
        };
        let variables: Vec<u64> = function.variables.iter().map(address).collect();
        let scope = isa::Scope { function, place, variables: &variables, symbols: &symbols };
        for statement in &function.statements {
            instructions.push(isa::decode(statement, &scope, &mut constants)?);
            lines.push(statement.line);
        }
        if function.is_kernel {
            kernels.push(Kernel {
                name: function.name.to_owned(),
                entry: place.entry,
                parameters,
                max_threads: function.max_threads,
                shared_bytes: own_shared_bytes,
                needs: needs[index],
            });
        } else {
            // Only kernels overlay each other's shared memory.
            shared_bytes = own_shared_bytes;
        }
    }
    let Module { version, target, .. } = module;
    Ok(Program { instructions, lines, constants: constants.rows, kernels, version, target })
}

fn place_shared(variable: &Variable, used: &mut usize) -> u64 {
    if variable.bytes == 0 {
        return window::DYNAMIC_SHARED;
    }
    let offset = used.next_multiple_of(variable.align);
    *used = offset + variable.bytes;
    window::SHARED + offset as u64
}

fn contents(variable: &Variable, addresses: &FxHashMap<&str, u64>) -> Result<Vec<u8>> {
    fn value(operand: &Operand, addresses: &FxHashMap<&str, u64>) -> Option<u64> {
        match operand {
            Operand::Integer(bits) => Some(*bits),
            Operand::Single(bits) => Some((*bits).into()),
            Operand::Double(value) => Some(value.to_bits()),
            Operand::Name(name) => addresses.get(name).copied(),
            Operand::Offset(base, offset) => Some(value(base, addresses)?.wrapping_add(*offset)),
            _ => None,
        }
    }
    let mut bytes = Vec::new();
    for operand in &variable.initial {
        let Some(value) = value(operand, addresses) else {
            bail!(INVALID_PTX, "{} cannot be initialised with {operand:?}", variable.name);
        };
        bytes.extend(&value.to_le_bytes()[..variable.element_bytes]);
    }
    bytes.resize(variable.bytes, 0);
    Ok(bytes)
}

/// Whom each function may call. A call through a pointer may reach any whose address is taken.
fn call_graph(module: &mut Module, addresses: &FxHashMap<&str, u64>) -> Vec<Vec<usize>> {
    let named = |operand: &mut Operand, into: &mut Vec<usize>| {
        operand.leaves(&mut |leaf| {
            if let Operand::Name(name) = leaf {
                into.extend(addresses.get(name).map(|at| (at - window::FUNCTION) as usize));
            }
        });
    };
    let mut calls = vec![Vec::new(); module.functions.len()];
    let (mut taken, mut indirect_callers) = (Vec::new(), Vec::new());
    for variable in &mut module.variables {
        variable.initial.iter_mut().for_each(|operand| named(operand, &mut taken));
    }
    for (index, function) in module.functions.iter_mut().enumerate() {
        for statement in &mut function.statements {
            let is_call = statement.mnemonic() == "call";
            if is_call && matches!(statement.operands.first(), Some(Operand::Register(_))) {
                indirect_callers.push(index);
            }
            let into = if is_call { &mut calls[index] } else { &mut taken };
            statement.operands.iter_mut().for_each(|operand| named(operand, into));
        }
    }
    taken.retain(|&index| !module.functions[index].is_kernel);
    indirect_callers.into_iter().for_each(|index| calls[index].extend(&taken));
    calls
}

/// The order of the code. A warp runs its lowest address first, so threads that are in a call
/// catch up with those that wait behind it.
fn callees_first(functions: &[Function], calls: &[Vec<usize>]) -> Result<Vec<usize>> {
    let (mut order, mut placed) = (Vec::new(), vec![false; functions.len()]);
    for kernels in [false, true] {
        let wanted = |index: usize| functions[index].is_kernel == kernels;
        while let Some(stuck) = (0..functions.len()).find(|&i| wanted(i) && !placed[i]) {
            let before = order.len();
            for index in (stuck..functions.len()).filter(|&index| wanted(index)) {
                if !placed[index] && calls[index].iter().all(|&callee| placed[callee]) {
                    placed[index] = true;
                    order.push(index);
                }
            }
            let name = functions[stuck].name;
            ensure!(order.len() > before, NOT_SUPPORTED, "{name}: recursion is not simulated");
        }
    }
    Ok(order)
}

fn place_functions(functions: &[Function], calls: &[Vec<usize>], order: &[usize]) -> Vec<Callee> {
    let result_bytes =
        |f: &Function| f.results.iter().map(|&r| f.variables[r].bytes).sum::<usize>();
    // Results are handed back through the start of local memory.
    let local_bytes = functions.iter().map(result_bytes).max().unwrap_or(0).next_multiple_of(16);
    let base = Frame { local_bytes, ..isa::RESERVED };
    let mut places = vec![Callee { base, ..Callee::default() }; functions.len()];
    for &caller in order.iter().rev() {
        let above = places[caller].base.after(&functions[caller]);
        for &callee in &calls[caller] {
            places[callee].base = places[callee].base.max(above);
        }
    }
    let mut entry = 0;
    for &index in order {
        let (function, place) = (&functions[index], &mut places[index]);
        place.entry = entry;
        entry += function.statements.len() as u32;
        for variable in function.parameters.iter().map(|&index| &function.variables[index]) {
            let start = variable.frame_offset.map(|offset| place.base.local_bytes + offset);
            place.parameters.extend(start.map(|start| start..start + variable.bytes));
        }
    }
    places
}
