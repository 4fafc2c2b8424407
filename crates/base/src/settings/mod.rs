//! Settings: declared once in one table, and read from the environment and configuration files.
//!
//! ```
//! use ferrule_base::settings::{Settings, Variables};
//!
//! let mut variables = Variables::default();
//! variables.set("NCCL_SHM_DISABLE", " 1 ");
//! let (settings, warnings) = Settings::new(variables)?;
//! assert!(settings.shm_disable && warnings.is_empty());
//! # Ok::<(), ferrule_base::settings::Invalid>(())
//! ```

mod lists;
mod review;
mod table;
mod values;
mod variables;

pub use lists::parse_algorithms;
pub use review::Verdict;
pub use table::{Settings, TABLE};
pub use values::{DeviceKind, parse_integer};
pub use variables::{Origin, Variable, Variables};

/// One row of [`TABLE`].
#[derive(Debug)]
pub struct Setting {
    /// The variable's name.
    pub name: &'static str,
    /// The value that holds when it is unset; empty for none.
    pub default: &'static str,
    /// The values that it takes, in words.
    pub allowed: &'static str,
    /// What it does.
    pub meaning: &'static str,
    apply: fn(&mut Settings, &str) -> Option<()>,
}

/// A value that its setting does not take.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name}={value} is not valid: it takes {allowed}")]
pub struct Invalid {
    /// The setting.
    pub name: &'static str,
    /// The value.
    pub value: String,
    /// What the setting takes.
    pub allowed: &'static str,
}

impl Setting {
    /// The row called `name`.
    pub fn find(name: &str) -> Option<&'static Self> {
        TABLE.iter().find(|setting| setting.name == name)
    }

    fn set(&self, settings: &mut Settings, value: &str) -> Result<(), Invalid> {
        let invalid = || Invalid { name: self.name, value: value.into(), allowed: self.allowed };
        (self.apply)(settings, value).ok_or_else(invalid)
    }

    /// Job scripts written for NCCL must keep running, so most of its settings forgive a bad value.
    fn is_strict(&self) -> bool {
        self.name.starts_with("FERRULE_") || matches!(self.name, "NCCL_ALGO" | "NCCL_PROTO")
    }
}

impl Settings {
    /// Interprets `variables`. Also returns warnings about what was passed over.
    pub fn new(mut variables: Variables) -> Result<(Self, Vec<String>), Invalid> {
        let mut settings = Self::default();
        let mut warnings = std::mem::take(&mut variables.problems);
        for setting in TABLE {
            match variables.get(setting.name).map(|value| setting.set(&mut settings, value)) {
                Some(Err(invalid)) if setting.is_strict() => return Err(invalid),
                Some(Err(invalid)) => {
                    warnings.push(format!("{invalid}; using the default"));
                    variables.set(setting.name, "");
                }
                _ => {}
            }
        }
        warnings.extend(variables.get("NCCL_ALGO").into_iter().flat_map(lists::lacking_algorithms));
        settings.variables = variables;
        Ok((settings, warnings))
    }

    /// The variables behind these settings, less those with bad values. Plugins read theirs here.
    pub fn variables(&self) -> &Variables {
        &self.variables
    }

    /// Whether `NCCL_COLLNET_ENABLE` or, by name, `NCCL_ALGO` asks for a CollNet.
    pub fn asks_for_collnet(&self) -> bool {
        self.collnet_enable == Some(true)
            || self.variables.get("NCCL_ALGO").is_some_and(lists::names_collnet)
    }

    /// What `NCCL_ALGO` and `NCCL_PROTO` allow.
    pub fn allowed(&self) -> crate::Allowed {
        crate::Allowed { algorithms: self.algorithms, protocols: self.protocols }
    }
}

impl Default for Settings {
    fn default() -> Self {
        let mut settings = Self::blank();
        for setting in TABLE.iter().filter(|setting| !setting.default.is_empty()) {
            setting.set(&mut settings, setting.default).expect("the table's defaults are valid");
        }
        settings
    }
}

#[cfg(test)]
mod tests;
