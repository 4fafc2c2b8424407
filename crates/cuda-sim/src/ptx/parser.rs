//! The grammar of PTX, as far as compilers and inline assembly use it.

use super::lexer::{Lexer, integer};
use super::syntax::{Function, Module, Operand, Statement, TAKE_RESULTS, Variable};
use crate::error::{Result, ensure};
use crate::isa::types::{Space, Type};
use rustc_hash::FxHashMap;

pub(crate) fn parse(text: &str) -> Result<Module<'_>> {
    let lexer = &mut Lexer::new(text);
    let mut module = Module::default();
    lexer.expect(".version")?;
    let version = lexer.peek().replace('.', "").parse();
    module.version = version.map_err(|_| lexer.unexpected("a version"))?;
    lexer.next();
    lexer.expect(".target")?;
    let target = lexer.peek().trim_start_matches("sm_").trim_end_matches('a').parse();
    module.target = target.map_err(|_| lexer.unexpected("a target"))?;
    lexer.skip_line();
    loop {
        match lexer.peek() {
            "" => return Ok(module),
            ".address_size" => [".address_size", "64"].iter().try_for_each(|t| lexer.expect(t))?,
            ".file" => lexer.skip_line(),
            ".pragma" => lexer.skip_past(";")?,
            ".section" => lexer.skip_past("}")?,
            ".visible" | ".weak" | ".extern" => _ = lexer.next(),
            ".entry" | ".func" => module.functions.extend(FunctionParser::parse(lexer)?),
            ".global" | ".const" | ".shared" => {
                module.variables.push(variable(lexer)?);
                lexer.expect(";")?;
            }
            _ => return Err(lexer.unexpected("a declaration")),
        }
    }
}

fn variable<'a>(lexer: &mut Lexer<'a>) -> Result<Variable<'a>> {
    let space = lexer.peek().strip_prefix('.').and_then(Space::named);
    let space = space.ok_or_else(|| lexer.unexpected("a state space"))?;
    let (mut align, mut element_bytes, mut elements) = (1, 0, 1);
    lexer.next();
    while let Some(word) = lexer.peek().strip_prefix('.') {
        lexer.next();
        match (word, Type::named(word)) {
            (_, Some(ty)) => element_bytes = ty.bytes(),
            // After the type, it is the alignment of what a pointer points at.
            ("align", _) if element_bytes > 0 => _ = lexer.count()?,
            ("align", _) => align = lexer.count()?,
            ("v2", _) => elements = 2,
            ("v4", _) => elements = 4,
            ("ptr" | "global" | "shared" | "const" | "local", _) => {}
            _ => return Err(lexer.unexpected(format_args!("a type in place of .{word}"))),
        }
    }
    let name = lexer.name()?;
    ensure!(element_bytes > 0, INVALID_PTX, "line {}: {name} has no type", lexer.line);
    let align = align.max(element_bytes * elements);
    while lexer.eat("[") {
        elements = elements.saturating_mul(if lexer.peek() == "]" { 0 } else { lexer.count()? });
        lexer.expect("]")?;
    }
    let mut initial = Vec::new();
    if lexer.eat("=") {
        initial = match operand(lexer)? {
            Operand::List(items) => items,
            item => vec![item],
        };
    }
    ensure!(elements < 1 << 32, INVALID_PTX, "line {}: {name} is too large", lexer.line);
    let bytes = elements.max(initial.len()) * element_bytes;
    Ok(Variable { name, space, align, element_bytes, bytes, frame_offset: None, initial })
}

fn operand<'a>(lexer: &mut Lexer<'a>) -> Result<Operand<'a>> {
    if lexer.eat("[") {
        let address = match operand(lexer)? {
            address @ Operand::Offset(..) => address,
            base => Operand::Offset(Box::new(base), 0),
        };
        return lexer.expect("]").map(|()| address);
    }
    for (open, close) in [("{", "}"), ("(", ")")] {
        if lexer.eat(open) {
            return Ok(Operand::List(operands(lexer, close)?));
        }
    }
    if lexer.eat("!") {
        return Ok(Operand::Not(Box::new(Operand::Name(lexer.name()?))));
    }
    if lexer.peek().starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
        return number(lexer);
    }
    let mut name = lexer.name()?;
    if name == "generic" && lexer.eat("(") {
        name = lexer.name()?;
        lexer.expect(")")?;
    }
    let base = match name {
        "_" => Operand::Nothing,
        "WARP_SZ" => Operand::Integer(32),
        _ => Operand::Name(name),
    };
    if lexer.eat("|") {
        Ok(Operand::Pair(Box::new([base, operand(lexer)?])))
    } else if lexer.eat("+") || lexer.peek() == "-" {
        match number(lexer)? {
            Operand::Integer(offset) => Ok(Operand::Offset(Box::new(base), offset)),
            _ => Err(lexer.unexpected("a whole offset")),
        }
    } else {
        Ok(base)
    }
}

fn operands<'a>(lexer: &mut Lexer<'a>, close: &str) -> Result<Vec<Operand<'a>>> {
    let mut items = Vec::new();
    while !lexer.eat(close) {
        if !items.is_empty() {
            lexer.expect(",")?;
        }
        items.push(operand(lexer)?);
    }
    Ok(items)
}

fn number<'a>(lexer: &mut Lexer<'a>) -> Result<Operand<'a>> {
    let negative = lexer.eat("-");
    let token = lexer.peek();
    let double = |value: f64| Operand::Double(if negative { -value } else { value });
    let number = match token.as_bytes() {
        [b'0', b'f' | b'F', ..] => u32::from_str_radix(&token[2..], 16)
            .ok()
            .map(|bits| Operand::Single(bits ^ (u32::from(negative) << 31))),
        [b'0', b'd' | b'D', ..] => {
            u64::from_str_radix(&token[2..], 16).ok().map(f64::from_bits).map(double)
        }
        _ if token.contains('.') => token.parse().ok().map(double),
        _ => integer(token).map(|n| Operand::Integer(if negative { n.wrapping_neg() } else { n })),
    };
    let number = number.ok_or_else(|| lexer.unexpected("a number"))?;
    lexer.next();
    Ok(number)
}

/// The names declared between one pair of braces.
#[derive(Default)]
struct Scope<'a> {
    parent: Option<usize>,
    names: FxHashMap<&'a str, Operand<'a>>,
    /// `%r<100>`, as its prefix, its first register and their number.
    ranges: Vec<(&'a str, Operand<'a>, u32)>,
    /// How much of the frame is in use. Sibling scopes overlay each other.
    frame_bytes: usize,
}

impl<'a> Scope<'a> {
    fn find(&self, name: &str) -> Option<Operand<'a>> {
        let in_range = self.ranges.iter().find_map(|(prefix, first, count)| {
            let index =
                name.strip_prefix(prefix)?.parse::<u32>().ok().filter(|index| index < count)?;
            match *first {
                Operand::Register(first) => Some(Operand::Register(first + index)),
                Operand::Predicate(first) => Some(Operand::Predicate(first + index)),
                _ => None,
            }
        });
        in_range.or_else(|| self.names.get(name).cloned())
    }
}

struct FunctionParser<'l, 'a> {
    lexer: &'l mut Lexer<'a>,
    function: Function<'a>,
    scopes: Vec<Scope<'a>>,
    scope: usize,
    statement_scopes: Vec<usize>,
}

impl<'l, 'a> FunctionParser<'l, 'a> {
    /// Gives nothing for a declaration without a body.
    fn parse(lexer: &'l mut Lexer<'a>) -> Result<Option<Function<'a>>> {
        let function = Function { is_kernel: lexer.next() == ".entry", ..Function::default() };
        let scopes = vec![Scope::default()];
        let mut parser = Self { lexer, function, scopes, scope: 0, statement_scopes: Vec::new() };
        parser.function.results = parser.parameters()?;
        parser.function.name = parser.lexer.name()?;
        parser.function.parameters = parser.parameters()?;
        parser.tuning()?;
        if parser.lexer.eat(";") {
            return Ok(None);
        }
        parser.lexer.expect("{")?;
        parser.body()?;
        parser.resolve();
        Ok(Some(parser.function))
    }

    fn parameters(&mut self) -> Result<Vec<usize>> {
        let mut parameters = Vec::new();
        if self.lexer.eat("(") {
            while !self.lexer.eat(")") {
                self.lexer.eat(",");
                parameters.push(self.declare_variable(!self.function.is_kernel)?);
            }
        }
        Ok(parameters)
    }

    fn tuning(&mut self) -> Result {
        loop {
            match self.lexer.peek() {
                ".maxntid" | ".reqntid" => {
                    self.lexer.next();
                    let mut threads = self.lexer.count()?;
                    while self.lexer.eat(",") {
                        threads = threads.saturating_mul(self.lexer.count()?);
                    }
                    self.function.max_threads = Some(threads);
                }
                ".minnctapersm" | ".maxnreg" => _ = (self.lexer.next(), self.lexer.count()?),
                ".noreturn" => _ = self.lexer.next(),
                ".pragma" => self.lexer.skip_past(";")?,
                _ => return Ok(()),
            }
        }
    }

    fn body(&mut self) -> Result {
        loop {
            match self.lexer.peek() {
                "{" => {
                    self.lexer.next();
                    let frame_bytes = self.scopes[self.scope].frame_bytes;
                    let parent = Some(self.scope);
                    self.scope = self.scopes.len();
                    self.scopes.push(Scope { parent, frame_bytes, ..Scope::default() });
                }
                "}" => {
                    let line = self.lexer.line;
                    self.lexer.next();
                    let Some(parent) = self.scopes[self.scope].parent else {
                        self.push(Statement { line, guard: None, opcode: "ret", operands: vec![] });
                        return Ok(());
                    };
                    self.scope = parent;
                }
                ";" => _ = self.lexer.next(),
                ".loc" => self.lexer.skip_line(),
                ".pragma" => self.lexer.skip_past(";")?,
                ".reg" => self.declare_registers()?,
                ".local" | ".param" => _ = self.declare_variable(true)?,
                ".shared" => _ = self.declare_variable(false)?,
                _ => self.statement()?,
            }
        }
    }

    fn declare_variable(&mut self, in_frame: bool) -> Result<usize> {
        let mut variable = variable(self.lexer)?;
        let (scope, function) = (&mut self.scopes[self.scope], &mut self.function);
        if in_frame {
            let offset = scope.frame_bytes.next_multiple_of(variable.align);
            variable.frame_offset = Some(offset);
            scope.frame_bytes = offset + variable.bytes;
            function.frame_bytes = function.frame_bytes.max(scope.frame_bytes);
        }
        let index = function.variables.len();
        scope.names.insert(variable.name, Operand::Variable(index));
        function.variables.push(variable);
        Ok(index)
    }

    fn declare_registers(&mut self) -> Result {
        self.lexer.next();
        let (next, kind): (_, fn(u32) -> Operand<'a>) = match self.lexer.peek() {
            ".pred" => (&mut self.function.predicates, Operand::Predicate),
            word if word.strip_prefix('.').and_then(Type::named).is_some() => {
                (&mut self.function.registers, Operand::Register)
            }
            _ => return Err(self.lexer.unexpected("a scalar type of up to 64 bits")),
        };
        self.lexer.next();
        loop {
            let (name, scope) = (self.lexer.name()?, &mut self.scopes[self.scope]);
            if self.lexer.eat("<") {
                let count = self.lexer.count()? as u32;
                ensure!(count < 1 << 22, INVALID_PTX, "{name}<{count}> is too many registers");
                self.lexer.expect(">")?;
                scope.ranges.push((name, kind(*next), count));
                *next += count;
            } else {
                scope.names.insert(name, kind(*next));
                *next += 1;
            }
            if !self.lexer.eat(",") {
                return self.lexer.expect(";");
            }
        }
    }

    fn statement(&mut self) -> Result {
        let line = self.lexer.line;
        let guard = if self.lexer.eat("@") { Some(operand(self.lexer)?) } else { None };
        let opcode = self.lexer.name()?;
        if self.lexer.eat(":") {
            let meaning = if self.lexer.eat(".branchtargets") {
                Operand::List(operands(self.lexer, ";")?)
            } else if self.lexer.eat(".callprototype") || self.lexer.eat(".calltargets") {
                self.lexer.skip_past(";").map(|()| Operand::Nothing)?
            } else {
                Operand::Label(self.function.statements.len())
            };
            self.scopes[self.scope].names.insert(opcode, meaning);
            return Ok(());
        }
        let mut statement = Statement { line, guard, opcode, operands: operands(self.lexer, ";")? };
        let returns = matches!(statement.operands.first(), Some(Operand::List(_)));
        let take_results = (returns && statement.mnemonic() == "call").then(|| Statement {
            line,
            guard: statement.guard.clone(),
            opcode: TAKE_RESULTS,
            operands: vec![statement.operands.remove(0)],
        });
        [statement].into_iter().chain(take_results).for_each(|statement| self.push(statement));
        Ok(())
    }

    fn push(&mut self, statement: Statement<'a>) {
        self.function.statements.push(statement);
        self.statement_scopes.push(self.scope);
    }

    /// Done last, since labels are used before they are declared.
    fn resolve(&mut self) {
        let scopes = &self.scopes;
        for (statement, &scope) in self.function.statements.iter_mut().zip(&self.statement_scopes) {
            let resolve = &mut |leaf: &mut Operand<'a>| {
                let Operand::Name(name) = *leaf else { return };
                let mut outwards = std::iter::successors(Some(scope), |&s| scopes[s].parent);
                if let Some(meaning) = outwards.find_map(|scope| scopes[scope].find(name)) {
                    *leaf = meaning;
                }
            };
            // A table of branch targets resolves to further names.
            let passes = if statement.mnemonic() == "brx" { 2 } else { 1 };
            for operand in statement.operands.iter_mut().chain(&mut statement.guard) {
                (0..passes).for_each(|_| operand.leaves(resolve));
            }
        }
    }
}
