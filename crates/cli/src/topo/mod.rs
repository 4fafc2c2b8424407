//! `ferrule topo`: what is in a machine, and the paths between its devices.

mod dot;
mod json;
pub(crate) mod output;
pub(crate) mod source;
pub(crate) mod svg;
mod text;

use output::Output;
use source::Source;

/// Show a machine's PCI tree, NVLinks and the paths between GPUs and network ports
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ferrule topo\n  nvidia-smi topo -m | ferrule topo -\n  \
                        ferrule topo dgx1 --fail-link 0-1 --svg dgx1.svg")]
pub(crate) struct Args {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    output: Output,
    /// Print the machine as NCCL's topology XML
    #[arg(long, conflicts_with = "json")]
    xml: bool,
}

pub(crate) fn run(mut args: Args) -> anyhow::Result<()> {
    args.output.check(&mut args.source, args.xml)?;
    let study = args.source.study()?;
    if args.xml {
        study.machine.notes.iter().for_each(|note| eprintln!("ferrule: {}", printable(note)));
    }
    args.output.emit(&study, None, |out| match () {
        () if args.xml => write!(out, "{}", study.machine.to_xml()),
        () if args.output.json => json::write(&study, out),
        () => write!(out, "{}", text::report(&study)),
    })
}

/// GB/s with no more digits than mean something.
pub(crate) fn rate(bandwidth: f64) -> String {
    let places = if bandwidth < 1.0 { 3 } else { 2 };
    format!("{bandwidth:.places$}").trim_end_matches('0').trim_end_matches('.').into()
}

/// Text from a file, made unable to steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c }).collect()
}

/// `1 GPU`, `2 GPUs`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
