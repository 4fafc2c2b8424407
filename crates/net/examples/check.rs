//! Runs the conformance checks on a plugin, with settings from the environment:
//! `cargo run -p ferrule-net --example check -- PATH`.

use std::env;
use std::process::ExitCode;

use ferrule_net::{Host, Level, conformance};

fn main() -> ExitCode {
    let Some(path) = env::args_os().nth(1) else {
        eprintln!("usage: check PATH");
        return ExitCode::from(2);
    };
    // Some checks provoke errors, so a sound plugin may warn too.
    let log = |level, line: &str| {
        if level == Level::Warn {
            eprintln!("plugin: {line}");
        }
    };
    match ferrule_net::load(path, &Host::new(log, |name| env::var(name).ok())) {
        Ok(net) => {
            let report = conformance::run(net.into(), &conformance::Options::default());
            print!("{report}");
            if report.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::from(2)
        }
    }
}
