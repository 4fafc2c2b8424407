//! Symbolic values: how each chunk was computed from the ranks' inputs.

use super::{Call, FaultKind};
use ferrule_base::Rank;

/// An index into [`Values`].
pub(super) type Value = u32;

#[derive(Clone, Copy)]
enum Node {
    Input {
        rank: Rank,
        block: u32,
        scaled: bool,
    },
    /// One step's work on a range of [`Values::operands`].
    Reduce {
        first: u32,
        count: u32,
        post: bool,
    },
}

/// A value written out in prefix form. Equal forms give equal bits.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Token {
    Input(Rank),
    Reduce(u32),
}

#[derive(Default)]
pub(super) struct Values {
    nodes: Vec<Node>,
    operands: Vec<Value>,
}

impl Values {
    fn add(&mut self, node: Node) -> Value {
        self.nodes.push(node);
        self.nodes.len() as u32 - 1
    }

    pub(super) fn input(&mut self, rank: Rank, block: u32, scaled: bool) -> Value {
        self.add(Node::Input { rank, block, scaled })
    }

    pub(super) fn reduce(&mut self, operands: &[Value], post: bool) -> Value {
        if let ([only], false) = (operands, post) {
            return *only;
        }
        let first = self.operands.len() as u32;
        self.operands.extend_from_slice(operands);
        self.add(Node::Reduce { first, count: operands.len() as u32, post })
    }

    /// Whether `value` is a plain copy of a block of a rank's input.
    pub(super) fn is_copy(&self, value: Value, of: (Rank, u32)) -> bool {
        let node = self.nodes[value as usize];
        matches!(node, Node::Input { rank, block, scaled: false } if (rank, block) == of)
    }

    /// Proves that `value` is the finished reduction of `block`, and says in which order.
    pub(super) fn form(
        &self,
        call: Call,
        value: Value,
        block: u32,
    ) -> Result<Vec<Token>, FaultKind> {
        let mut missing = vec![true; call.ranks as usize];
        let (mut form, mut stack) = (Vec::new(), vec![value]);
        let mut flags = Ok(());
        while let Some(next) = stack.pop() {
            let post = match self.nodes[next as usize] {
                Node::Input { rank, block: from, scaled } => {
                    if from != block || !std::mem::take(&mut missing[rank.index()]) {
                        return Err(FaultKind::WrongInputs { block });
                    }
                    if !scaled {
                        flags = Err(FaultKind::Pre { block });
                    }
                    form.push(Token::Input(rank));
                    false
                }
                Node::Reduce { first, count, post } => {
                    stack.extend(self.operands[first as usize..][..count as usize].iter().rev());
                    form.push(Token::Reduce(count));
                    post
                }
            };
            if post != (next == value) {
                flags = Err(FaultKind::Post { block });
            }
        }
        if missing.contains(&true) {
            return Err(FaultKind::WrongInputs { block });
        }
        flags.map(|()| form)
    }
}

/// Whether a form takes every input in one step, in rank order.
pub(super) fn is_in_rank_order(form: &[Token]) -> bool {
    (0..).zip(&form[1..]).all(|(rank, token)| *token == Token::Input(Rank(rank)))
}
