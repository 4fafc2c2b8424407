//! Where the [`Plane`](super::plane::Plane) meets the operating system.

mod folder;
mod node;
mod reactor;
mod stream;

pub(super) use node::Node;
