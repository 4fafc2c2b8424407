"""The build back end (PEP 517) with which pip installs from a checkout or a git URL."""

import shutil
import subprocess
from pathlib import Path


class UnsupportedOperation(Exception):
    """PEP 517's way to refuse a hook."""


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None
) -> str:
    """Builds a wheel for this machine, and gives its file name."""
    if shutil.which("cargo") is None:
        raise SystemExit("building ferrule-ccl needs Rust's cargo on PATH: see https://rustup.rs")
    command = ["cargo", "xtask", "wheel", "--local"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    wheel = Path(printed.splitlines()[-1])
    shutil.copy(wheel, wheel_directory)
    return wheel.name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    """Refuses: the source is the repository."""
    raise UnsupportedOperation("ferrule-ccl has no sdist: build a wheel, or use the git URL")
