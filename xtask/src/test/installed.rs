//! `cargo xtask test-installed`: the wheel and the packages, installed and used by `tests/installed`.

use crate::release::Release;
use crate::shell::{self, ISOLATION};
use crate::torch::Torch;
use crate::{package, tools, wheel};
use anyhow::Result;
use std::env;
use std::ffi::OsString;

#[derive(clap::Args)]
#[command(after_help = "Example: cargo xtask test-installed -k killed")]
pub(crate) struct Args {
    /// Arguments for pytest
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    check(&Release::portable()?, &args.arguments)
}

pub(crate) fn check(release: &Release, arguments: &[OsString]) -> Result<()> {
    let torch = Torch::install()?;
    let cmake = tools::pip("cmake", &["--no-compile", "cmake==4.5.1"])?.join("cmake/data/bin");
    let mpi = tools::pip_prefix("mpich-wheel", &["mpich==4.3.2"])?.join("bin");
    package::build(release)?;
    let site = torch.with_wheel(&wheel::build(release)?)?;

    let mut pytest = site.python(&[cmake, mpi])?;
    pytest.args(["-m", "pytest", "--quiet", "-rs", "-p", "no:cacheprovider", "--basetemp=tests"]);
    pytest.arg(shell::root().join("tests/installed")).args(arguments);
    for (name, _) in env::vars_os() {
        let is_setting =
            ["NCCL_", "FERRULE_"].iter().any(|start| name.to_string_lossy().starts_with(start));
        if is_setting && name != "NCCL_SOCKET_IFNAME" {
            pytest.env_remove(name);
        }
    }
    pytest.env("NCCL_CONF_FILE", "/dev/null").env("FERRULE_DEVICE", "host");
    pytest.env("NCCL_IB_DISABLE", "1");
    pytest.env("FERRULE_TEST_NVIDIA", super::install::nvidia()?);
    pytest.env("FERRULE_TEST_ISOLATED", if ISOLATION.is_empty() { "" } else { "1" });
    shell::run(&mut pytest)
}
