"""`cargo xtask install`, the tarball and the .deb, and what all packages need of a system."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from harness import ROOT, attempt, missing, need_own_network, run

import ferrule

NAME = f"ferrule-{ferrule.__version__}"
EXAMPLES = "share/doc/ferrule/examples/c"
ONE_PROCESS = "".join(f"rank {rank}: sum 10\n" for rank in range(4))


def package(pattern: str) -> Path:
    (found,) = (ROOT / "dist/packages").glob(pattern)
    return found


def unpack(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    run("tar", "-xf", package("*.tar.gz"), "-C", folder)
    return folder / NAME


def build(source: Path, program: Path, search: Path, compiler: str = "cc", **more: Path) -> Path:
    flags = run(
        "pkg-config", "--cflags", "--libs", "ferrule", cwd=None, PKG_CONFIG_PATH=search, **more
    )
    run(compiler, "-Wall", "-Wextra", "-Werror", source, *shlex.split(flags), "-o", program)
    return program


def install(prefix: Path) -> tuple[int, str]:
    done = attempt("cargo", "xtask", "install", "--no-build", "--prefix", prefix, cwd=ROOT)
    return done.returncode, done.stdout


def test_a_c_example_builds_against_an_install_through_pkg_config(tmp_path: Path) -> None:
    prefix = tmp_path / "a prefix"
    # The second time is an upgrade.
    for status, printed in install(prefix), install(prefix):
        assert status == 0, printed
    source = ROOT / "examples/c/one_process.c"
    program = build(source, tmp_path / "example", prefix / "lib/pkgconfig")
    assert run(program) == f"{ONE_PROCESS}Ferrule {ferrule.__version__}\n"
    assert ferrule.__version__ in run(prefix / "bin/ferrule", "--version")


def test_install_changes_nothing_where_nvidias_files_are(tmp_path: Path) -> None:
    theirs = tmp_path / "lib/libnccl.so.2.28.9"
    theirs.parent.mkdir()
    theirs.write_text("NVIDIA's")
    (link := tmp_path / "lib/libnccl.so.2").symlink_to(theirs.name)
    status, printed = install(tmp_path)
    assert status != 0 and f"not Ferrule's:\n  {link}\n" in printed
    assert set(tmp_path.rglob("*")) == {theirs.parent, theirs, link}
    assert link.read_text() == "NVIDIA's"


def test_copies_side_by_side_each_load_their_own_plugins(tmp_path: Path) -> None:
    first, second = unpack(tmp_path / "first"), unpack(tmp_path / "second")
    for own, other in (first, second), (second, first):
        program = build(own / EXAMPLES / "one_process.c", own / "example", own / "lib/pkgconfig")
        printed = run(program, NCCL_SHM_DISABLE="1", NCCL_NET="Socket", NCCL_DEBUG="INFO")
        assert f"{own}/lib/libnccl-net-socket.so" in printed and str(other) not in printed


def test_cmake_finds_the_tarball_by_its_version(tmp_path: Path) -> None:
    source = unpack(tmp_path) / EXAMPLES
    configure = ["cmake", "-S", str(source), "-D", f"CMAKE_PREFIX_PATH={tmp_path}"]
    run(*configure, "-B", tmp_path / "build", "-D", "CMAKE_DISABLE_FIND_PACKAGE_MPI=ON")
    run("cmake", "--build", tmp_path / "build")
    assert ONE_PROCESS in run(tmp_path / "build/one_process")
    lists = source / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace("Ferrule 0.1", "Ferrule 99"))
    assert 'requested version "99"' in attempt(*configure, "-B", tmp_path / "build").stdout


def test_one_rank_a_process_under_mpi(tmp_path: Path) -> None:
    need_own_network()
    prefix = unpack(tmp_path)
    source, search = prefix / EXAMPLES / "with_mpi.c", prefix / "lib/pkgconfig"
    program = build(source, tmp_path / "example", search, "mpicc")
    printed = run("mpiexec", "-launcher", "fork", "-iface", "lo", "-n", "3", program)
    assert sorted(printed.splitlines()) == [f"rank {rank}: sum 6" for rank in range(3)]


def test_dpkg_installs_and_removes_the_deb(tmp_path: Path) -> None:
    if not shutil.which("dpkg"):
        missing("dpkg")
    root = tmp_path / "root"
    for folder in "var/lib/dpkg/alternatives", "etc/alternatives", "usr/bin":
        (root / folder).mkdir(parents=True)
    dpkg = ["dpkg", f"--root={root}", f"--log={tmp_path}/log"]
    dpkg += ["--force-script-chrootless,depends,not-root,bad-path"]
    run(*dpkg, "--install", package("*.deb"))

    files = run("dpkg-query", f"--admindir={root}/var/lib/dpkg", "--listfiles", NAME).splitlines()
    assert {file for file in files if not file.startswith(f"/opt/{NAME}")} == {"/.", "/opt"}
    assert os.readlink(root / "etc/alternatives/ferrule") == f"/opt/{NAME}/bin/ferrule"
    found = root / os.readlink(root / "etc/alternatives/ferrule.pc").lstrip("/")
    source = root / "opt" / NAME / EXAMPLES / "one_process.c"
    program = build(source, tmp_path / "example", found.parent, PKG_CONFIG_SYSROOT_DIR=root)
    assert ONE_PROCESS in run(program, LD_LIBRARY_PATH=root / "opt" / NAME / "lib")

    run(*dpkg, "--remove", NAME)
    assert not (root / "opt" / NAME).exists() and not (root / "usr/bin/ferrule").is_symlink()


def too_new(file: Path) -> list[str]:
    """What a binary needs that glibc 2.28 alone does not have."""
    versions = set(re.findall(r"Name: (GLIBC_\S+)", run("readelf", "--version-info", file)))
    needs = [name for name in versions if not re.fullmatch(r"GLIBC_2\.(1?\d|2[0-8])(\.\d+)?", name)]
    libraries = re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "--dynamic", file))
    glibc = r"lib(c|m|dl|rt|util|pthread)\.|ld-"
    needs += [name for name in libraries if not re.match(glibc, name)]
    # A linker leaves a function that the old glibc lacks undefined, and without a version.
    symbols = re.findall(r"GLOBAL +DEFAULT +UND (\S+)", run("readelf", "--dyn-syms", "-W", file))
    return needs + [name for name in symbols if not re.match(r".*@|_?Py", name)]


@pytest.mark.parametrize("kind", ["wheel", "tarball", "deb"])
def test_it_needs_no_more_than_glibc_2_28(kind: str, tmp_path: Path) -> None:
    if kind == "deb":
        run("ar", "x", package("*.deb"), cwd=tmp_path)
        run("tar", "-xf", "data.tar.gz", cwd=tmp_path)
    elif kind == "tarball":
        unpack(tmp_path)
    folder = ferrule.prefix() if kind == "wheel" else tmp_path
    files = [file for file in folder.rglob("*") if file.is_file() and file.suffix != ".cubin"]
    needs = {file.name: too_new(file) for file in files if file.read_bytes()[:4] == b"\x7fELF"}
    libraries = {file.name for file in (ROOT / "dist/lib").glob("*.so*")}
    assert needs.keys() >= {"ferrule", "libnccl.so.2", *libraries}
    if "libnccl-net-ib.so" in needs:
        needs["libnccl-net-ib.so"].remove("libibverbs.so.1")
    assert not any(needs.values()), needs


def test_that_check_objects_to_a_newer_function(tmp_path: Path) -> None:
    (tmp_path / "new.c").write_text("int gettid(void); int id(void) { return gettid(); }")
    for flags in [], ["-nostdlib"]:
        run("cc", "-shared", "-fPIC", *flags, "new.c", "-o", "new.so", cwd=tmp_path)
        assert too_new(tmp_path / "new.so") in (["GLIBC_2.30"], ["gettid"])
