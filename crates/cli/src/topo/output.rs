//! Where reports and drawings go.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use ferrule_graph::plan::HostPlan;

use super::{
    dot,
    source::{Source, Study},
    svg,
};

#[derive(clap::Args)]
pub(crate) struct Output {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// Draw as SVG, into a .svg file or else on standard output
    #[arg(long, value_name = "OUT.svg", num_args = 0..=1, default_missing_value = "-")]
    svg: Option<PathBuf>,
    /// Draw for Graphviz, into a .dot file or else on standard output
    #[arg(long, value_name = "OUT.dot", num_args = 0..=1, default_missing_value = "-")]
    dot: Option<PathBuf>,
}

impl Output {
    /// In `--svg machine.xml` the file is the input, and must not be overwritten with the drawing.
    pub(crate) fn check(&mut self, source: &mut Source, xml: bool) -> anyhow::Result<()> {
        let drawings = [(&mut self.svg, &["svg"][..]), (&mut self.dot, &["dot", "gv"][..])];
        let mut printing = usize::from(self.json) + usize::from(xml);
        for (path, extensions) in drawings {
            let Some(path) = path else { continue };
            let extension = path.extension().unwrap_or_default();
            let drawing = extensions.iter().any(|known| extension.eq_ignore_ascii_case(known));
            if source.file.is_none() && !drawing && !is_stdout(path) {
                source.file = Some(std::mem::replace(path, "-".into()));
            }
            let input = source.file.as_ref().and_then(|file| file.canonicalize().ok());
            if input.is_some() && input == path.canonicalize().ok() {
                bail!("{} is the input, and would be overwritten", path.display());
            }
            printing += usize::from(is_stdout(path));
        }
        if printing > 1 {
            bail!(
                "only one format can go to standard output; give the drawing a file, as in --svg out.svg"
            );
        }
        Ok(())
    }

    /// Writes the drawings, and prints the report unless a drawing takes its place.
    pub(crate) fn emit(
        &self,
        study: &Study,
        plan: Option<&HostPlan>,
        report: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let mut printed = None;
        for (path, draw) in [(&self.svg, svg::draw as Draw), (&self.dot, dot::draw)] {
            match path {
                Some(path) if is_stdout(path) => printed = Some(draw(study, plan)),
                Some(path) => std::fs::write(path, draw(study, plan))
                    .with_context(|| format!("cannot write {}", path.display()))?,
                None => {}
            }
        }
        let mut out = io::BufWriter::new(io::stdout().lock());
        let written = match printed {
            Some(drawing) => out.write_all(drawing.as_bytes()),
            None => report(&mut out),
        };
        written.and_then(|()| out.flush()).context("cannot write to standard output")
    }
}

type Draw = fn(&Study, Option<&HostPlan>) -> String;

fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}
