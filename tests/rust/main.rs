//! Tests of `dist/` from outside. They link none of Ferrule's crates.
//!
//! `cargo xtask test` builds `dist/` and installs the clients. After that, `cargo xtask dist` and
//! `cargo test -p ferrule-tests FILTER` run a few. Most are cases in `tests/c`.

mod abi;
mod cases;
mod clients;
mod faults;
mod harness;
mod with_cudarc;

use libtest_mimic::Arguments;
use std::process::ExitCode;

fn main() -> ExitCode {
    if std::env::args().nth(1).as_deref() == Some(with_cudarc::ARGUMENT) {
        with_cudarc::main();
        return ExitCode::SUCCESS;
    }
    if std::env::args().nth(1).as_deref() == Some(faults::soak::ARGUMENT) {
        return faults::soak::main();
    }
    let tests = [abi::tests(), cases::tests(), clients::tests(), faults::tests()]
        .into_iter()
        .flatten()
        .collect();
    libtest_mimic::run(&Arguments::from_args(), tests).exit_code()
}
