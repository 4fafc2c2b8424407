"""The installed wheel, used as its manual says."""

import importlib.metadata
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from harness import ROOT, attempt, missing, need_own_network, python, run

import ferrule

# Prints the version of Ferrule that answers for NCCL, opened as a program of NVIDIA's would open it.
WHO_ANSWERS = """
import ctypes
ask = ctypes.CDLL("libnccl.so.2").ferruleGetVersionString
ask.restype = ctypes.c_char_p
print("Ferrule", ask().decode())
"""


@pytest.fixture
def nvidia() -> Path:
    folder = os.environ.get("FERRULE_TEST_NVIDIA") or missing("NVIDIA's wheel")
    return Path(folder) / "nvidia/nccl/lib/libnccl.so.2"


def test_it_is_installed_outside_the_checkout_with_all_of_dist() -> None:
    assert ROOT not in ferrule.prefix().parents
    assert importlib.metadata.version("ferrule-ccl") == ferrule.__version__
    assert (ferrule.prefix() / "py.typed").exists()
    for folder in "bin", "include", "lib":
        for file in filter(Path.is_file, (ROOT / "dist" / folder).rglob("*")):
            installed = ferrule.prefix() / file.relative_to(ROOT / "dist")
            assert installed.read_bytes() == file.read_bytes(), file


def test_ddp_under_torchrun_reaches_gloos_weights(tmp_path: Path) -> None:
    need_own_network()
    example = shutil.copy(ROOT / "examples/python/train_ddp.py", tmp_path)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    for backend in "ferrule", "gloo":
        arguments = ["--backend", backend, "--steps=100", "--save", backend]
        printed = run(*torchrun, "--nproc-per-node=2", example, *arguments, cwd=tmp_path)
        losses = [float(line.split()[-1]) for line in printed.splitlines() if " loss " in line]
        assert losses[-1] < losses[0] / 2, printed
    torch.testing.assert_close(torch.load(tmp_path / "ferrule"), torch.load(tmp_path / "gloo"))


def test_the_command_and_the_module_find_the_wheels_own_plugins() -> None:
    settings = {"NCCL_SHM_DISABLE": "1", "NCCL_NET": "Socket", "NCCL_DEBUG": "INFO"}
    plugin = str(ferrule.prefix() / "lib/libnccl-net-socket.so")
    assert plugin in run("ferrule", "bench", "-g", "2", "-e", "8", cwd=None, **settings)
    program = """
from concurrent.futures import ThreadPoolExecutor
from ferrule.lib import _native
id = _native.unique_id()
list(ThreadPoolExecutor(2).map(lambda rank: _native.Communicator(id, rank, 2, 60, False), [0, 1]))
"""
    assert plugin in python(program, **settings)


def test_run_wins_over_nvidias_library_wherever_that_is_named(nvidia: Path) -> None:
    command = ["ferrule", "run", "--", sys.executable, "-c", WHO_ANSWERS]
    assert attempt(*command[3:], LD_LIBRARY_PATH=nvidia.parent).returncode != 0
    assert run(*command, LD_LIBRARY_PATH=nvidia.parent) == f"Ferrule {ferrule.__version__}\n"
    printed = run(*command, LD_PRELOAD=nvidia)
    assert f"already loads an NCCL, {nvidia}" in printed and "Ferrule 0." in printed


def test_run_passes_the_status_on_and_refuses_what_cannot_work(
    nvidia: Path, tmp_path: Path
) -> None:
    assert attempt("ferrule", "run", "sh", "-c", "exit 7").returncode == 7
    for arguments, cause in [
        (["--", "no-such-program"], "cannot start no-such-program"),
        (["--library", "absent.so", "true"], "cannot read absent.so"),
        (["--library", str(ROOT / "LICENSE"), "true"], "is not Ferrule's libnccl"),
    ]:
        done = attempt("ferrule", "run", *arguments)
        assert done.returncode == 2 and cause in done.stdout

    spaced = tmp_path / "a b"
    spaced.mkdir()
    library = str(shutil.copy(ferrule.library_path(), spaced))
    assert library in run("ferrule", "run", "--library", library, "cat", "/proc/self/maps")


def test_preload_wins_unless_nvidias_is_loaded_and_then_says_so(nvidia: Path) -> None:
    twice = (
        "import ferrule; assert ferrule.preload() == ferrule.preload() == ferrule.library_path()"
    )
    assert "Ferrule 0." in python(twice + WHO_ANSWERS, LD_LIBRARY_PATH=nvidia.parent)
    # As torch does: NVIDIA's is opened by its path, and a name then binds to the first that has it.
    bound = f"""
import ctypes, ferrule
ours, theirs = ctypes.CDLL(ferrule.preload()), ctypes.CDLL({str(nvidia)!r}, ctypes.RTLD_GLOBAL)
where = lambda library: ctypes.cast(library.ncclAllReduce, ctypes.c_void_p).value
assert where(ctypes.CDLL(None)) == where(ours) != where(theirs)
"""
    python(bound)
    late = f"import ctypes, ferrule; ctypes.CDLL({str(nvidia)!r}); ferrule.preload()"
    printed = attempt(sys.executable, "-c", late).stdout
    assert f"RuntimeError: NVIDIA's NCCL is already loaded, from {nvidia.resolve()}" in printed


def test_topology_gives_devices_links_and_paths(tmp_path: Path) -> None:
    assert any(device.kind == "cpu" for device in ferrule.topology().devices)
    file = tmp_path / "-dgx1.xml"
    file.write_text(run("ferrule", "topo", "dgx1", "--xml"))
    for machine in ferrule.topology("dgx1"), ferrule.topology(file):
        assert [gpu.rank for gpu in machine.gpus] == list(range(8))
        assert (machine.gpu_to_gpu[0][1].kind, machine.gpu_to_gpu[0][1].bandwidth) == ("NVL", 20)
        assert len(machine.gpu_to_net[0]) == len(machine.nets) > 0
        nvlinks = [link for link in machine.links if link.kind == "NVLink"]
        assert {machine.devices[link.target].kind for link in nvlinks} == {"gpu"}
        assert sum(link.bandwidth for link in nvlinks) == 8 * 6 * 20
    with pytest.raises(ValueError, match="there is no file dgx9"):
        ferrule.topology("dgx9")
