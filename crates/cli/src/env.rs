//! `ferrule env`: what becomes of each variable that is set.

use anyhow::Result;
use ferrule_base::settings::{Origin, Setting, Settings, TABLE, Variable, Variables, Verdict};
use serde::Serialize;
use std::io::{self, Write};

/// Show which NCCL_* and FERRULE_* variables are set, and what becomes of each
#[derive(clap::Args)]
#[command(after_help = "Example:\n  NCCL_ALGO=Ring NCCL_DEBGU=INFO ferrule env")]
pub(crate) struct Args {
    /// Also list every setting, with its default and its meaning
    #[arg(short, long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    variables: Vec<Finding<'a>>,
    /// Files and lines that could not be read.
    problems: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    settings: Option<Vec<Description>>,
}

#[derive(Serialize)]
struct Finding<'a> {
    name: &'a str,
    /// `None` for a secret.
    value: Option<&'a str>,
    origin: String,
    status: &'static str,
    note: Option<String>,
    /// The name that was probably meant.
    suggestion: Option<String>,
}

#[derive(Serialize)]
struct Description {
    name: &'static str,
    default: Option<&'static str>,
    allowed: &'static str,
    meaning: &'static str,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let variables = Variables::load();
    let report = Report {
        variables: variables.iter().map(|(name, variable)| Finding::new(name, variable)).collect(),
        problems: variables.problems(),
        settings: args.all.then(|| TABLE.iter().map(Description::new).collect()),
    };
    let out = &mut io::stdout().lock();
    match args.json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?,
        false => report.print(out)?,
    }
    Ok(())
}

impl<'a> Finding<'a> {
    fn new(name: &'a str, variable: &'a Variable) -> Self {
        let mut suggestion = None;
        let (status, note) = match Verdict::of(name, &variable.value) {
            Verdict::Used if name == "NCCL_CONF_FILE" && variable.origin != Origin::Environment => {
                ("ignored", Some("only the environment can name the file".into()))
            }
            Verdict::Used => ("used", warnings_alone(name, variable).and_then(|mut all| all.pop())),
            Verdict::Ignored => ("ignored", Some("a setting of NCCL's with no effect here".into())),
            Verdict::Unknown(None) => ("ignored", Some("unknown, unless a plugin reads it".into())),
            Verdict::Unknown(Some(meant)) => {
                ("ignored", Some(format!("unknown: did you mean {}?", suggestion.insert(meant))))
            }
            Verdict::Invalid(invalid) => {
                let effect = match warnings_alone(name, variable) {
                    Some(_) => "the default is used",
                    None => "init will fail",
                };
                ("invalid", Some(format!("{effect}: it takes {}", invalid.allowed)))
            }
        };
        let value = Some(variable.value.as_str()).filter(|_| !is_secret(name));
        Self { name, value, origin: variable.origin.to_string(), status, note, suggestion }
    }
}

/// What init would warn of if only this variable were set; `None` if it would fail.
pub(crate) fn warnings_alone(name: &str, variable: &Variable) -> Option<Vec<String>> {
    let mut alone = Variables::default();
    alone.set(name, &variable.value);
    Settings::new(alone).ok().map(|(_, warnings)| warnings)
}

/// This output gets pasted into bug reports, so a mistyped secret and a plugin's count as well.
fn is_secret(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    ["SECRET", "PASSW", "TOKEN", "CREDENTIAL"].iter().any(|part| name.contains(part))
        || name.split('_').any(|word| {
            // SOCKET is two slips away, too.
            word == "KEY" || word != "SOCKET" && strsim::damerau_levenshtein(word, "SECRET") <= 2
        })
}

impl Description {
    fn new(setting: &Setting) -> Self {
        let &Setting { name, default, allowed, meaning, .. } = setting;
        Self { name, default: Some(default).filter(|text| !text.is_empty()), allowed, meaning }
    }
}

impl Report<'_> {
    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        if self.variables.is_empty() {
            writeln!(out, "No NCCL_* or FERRULE_* variable is set.")?;
        }
        for Finding { name, value, origin, status, note, .. } in &self.variables {
            let line = format!("{status:<8} {name}={}  ({origin})", value.unwrap_or("<hidden>"));
            writeln!(out, "{}", printable(&line))?;
            if let Some(note) = note {
                writeln!(out, "{:<8}   {}", "", printable(note))?;
            }
        }
        for problem in self.problems {
            writeln!(out, "{:<8} {}", "unread", printable(problem))?;
        }
        for Description { name, default, allowed, meaning } in self.settings.iter().flatten() {
            let default = default.unwrap_or("unset");
            writeln!(out, "\n{name} (default: {default})\n    {meaning}\n    Takes {allowed}.")?;
        }
        Ok(())
    }
}

/// `text` with its control characters spelled out, so that it cannot drive the terminal.
pub(crate) fn printable(text: &str) -> String {
    let spell = |c: char| if c.is_control() { c.escape_debug().collect() } else { c.to_string() };
    text.chars().map(spell).collect()
}
