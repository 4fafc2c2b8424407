//! Four threads average their gradients: `cargo run --example all_reduce`.
//!
//! Processes do the same, once one of them has handed `id.to_bytes()` to the others.

use ferrule::{Communicator, Op, Result, UniqueId};

const RANKS: u32 = 4;

fn train(id: &UniqueId, rank: u32) -> Result<()> {
    let world = Communicator::new(id, rank, RANKS)?;
    let mut gradients = vec![rank as f32; 1 << 20];
    world.all_reduce_in_place(&mut gradients, Op::Avg)?;
    println!("rank {rank} of {}: the mean is {}", world.size(), gradients[0]);
    Ok(())
}

fn main() -> Result<()> {
    let id = UniqueId::new()?;
    let threads: Vec<_> =
        (0..RANKS).map(|rank| std::thread::spawn(move || train(&id, rank))).collect();
    threads.into_iter().try_for_each(|thread| thread.join().expect("no rank panics"))
}
