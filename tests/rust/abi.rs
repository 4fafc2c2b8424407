//! The library's symbols and headers, against NVIDIA's and against the manual's table.

use crate::cases::{self, Run};
use crate::harness::{self, dist, named, nvidia, run, tool};
use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use regex_lite::Regex;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

type Names = BTreeSet<String>;

pub(crate) fn tests() -> Vec<Trial> {
    named!("abi":
        the_manual_lists_nvidias_functions,
        exports_are_the_manuals_functions_their_twins_and_our_own,
        the_manual_marks_exactly_the_calls_that_are_refused,
        the_cases_call_every_function,
        the_library_has_nccls_soname_and_needs_only_the_c_runtime,
        headers_compile_as_c_and_cxx_without_cuda,
        headers_compile_as_c_and_cxx_with_cuda,
        nccl_h_equals_nvidias_in_constants_layouts_and_signatures,
        nccl_properties_h_equals_nvidias_in_layout,
    )
}

/// The first group of each match.
fn find_all(pattern: &str, text: &str) -> Vec<String> {
    let pattern = Regex::new(pattern).expect("a valid pattern");
    pattern.captures_iter(text).map(|found| found[1].to_owned()).collect()
}

fn same(ours: &Names, wanted: &Names) -> Result<()> {
    let lacking: Vec<_> = wanted.difference(ours).collect();
    let extra: Vec<_> = ours.difference(wanted).collect();
    ensure!(ours == wanted, "lacking: {lacking:#?}\nextra: {extra:#?}");
    Ok(())
}

/// The functions of docs/api.md whose status matches `status`.
fn manual(status: &str) -> Result<Names> {
    let page = fs::read_to_string(harness::root().join("docs/api.md"))?;
    Ok(find_all(&format!(r"(?m)^\| `(nccl\w+)` \| (?:{status}) \|"), &page).into_iter().collect())
}

const ANY_STATUS: &str = "yes|partly|no";

fn symbols(file: &Path, which: &str) -> Result<Names> {
    let listing = run(tool("nm").args(["--dynamic", "--portability", which]).arg(file))?;
    Ok(find_all(r"(?m)^(\S+)", &listing).into_iter().collect())
}

fn with_twins(names: Names) -> Names {
    let twinned = names.iter().filter(|name| *name != "ncclResetDebugInitInternal");
    twinned.map(|name| format!("p{name}")).chain(names.iter().cloned()).collect()
}

fn the_manual_lists_nvidias_functions() -> Result<()> {
    let theirs = symbols(&nvidia("nccl/lib/libnccl.so.2")?, "--defined-only")?;
    ensure!(manual(ANY_STATUS)?.len() == 97);
    same(&with_twins(manual(ANY_STATUS)?), &theirs)
}

fn exports_are_the_manuals_functions_their_twins_and_our_own() -> Result<()> {
    let mut wanted = with_twins(manual(ANY_STATUS)?);
    wanted.extend(find_all(r"(ferrule\w+)\(", &fs::read_to_string(dist("include/ferrule.h")?)?));
    same(&symbols(&dist("lib/libnccl.so.2")?, "--defined-only")?, &wanted)
}

fn the_manual_marks_exactly_the_calls_that_are_refused() -> Result<()> {
    let refused = find_all(r"(?m)^refused (\w+)$", &Run::new("unsupported_calls", 2).output()?);
    same(&manual("partly|no")?, &refused.into_iter().collect())
}

/// So each "yes" in the manual has a case behind it.
fn the_cases_call_every_function() -> Result<()> {
    let called = symbols(cases::program()?, "--undefined-only")?;
    let called = called.iter().map(|name| name.replace("pnccl", "nccl"));
    same(&called.filter(|name| name.starts_with("nccl")).collect(), &manual(ANY_STATUS)?)
}

fn the_library_has_nccls_soname_and_needs_only_the_c_runtime() -> Result<()> {
    let dynamic = run(tool("readelf").arg("--dynamic").arg(dist("lib/libnccl.so")?))?;
    ensure!(find_all(r"\(SONAME\).*\[(.*)\]", &dynamic) == ["libnccl.so.2"], "{dynamic}");
    // The library's threads outlive a dlclose.
    ensure!(dynamic.contains("NODELETE"), "{dynamic}");
    let runtime = ["ld-linux", "libc.", "libdl.", "libgcc_s.", "libm.", "libpthread.", "librt."];
    let needed = find_all(r"\(NEEDED\).*\[(.*)\]", &dynamic);
    let is_runtime = |library: &String| runtime.iter().any(|name| library.starts_with(name));
    ensure!(!needed.is_empty() && needed.iter().all(is_runtime), "it needs {needed:?}");
    Ok(())
}

fn compile_headers(name: &str, flags: &[PathBuf], further_source: &str) -> Result<()> {
    let source = harness::scratch("headers")?.join(name);
    let uses = "#include <ferrule.h>
        #include <nccl_properties.h>
        ncclConfig_t a = NCCL_CONFIG_INITIALIZER;
        ncclCollConfig_t b = NCCL_COLLCONFIG_INITIALIZER;
        ncclSimInfo_t c = NCCL_SIM_INFO_INITIALIZER;
        ncclEncryptionConfig_t d = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
        ncclCommProperties_t e = NCCL_COMM_PROPERTIES_INITIALIZER;\n";
    fs::write(&source, [uses, further_source].concat())?;
    for (language, standard) in [("c", "-std=c99"), ("c", "-std=c17"), ("c++", "-std=c++17")] {
        let mut cc = tool("cc");
        cc.args(["-x", language, standard, "-fsyntax-only", "-Wall", "-Wextra", "-pedantic"]);
        run(cc.args(["-Werror", "-I"]).arg(dist("include")?).args(flags).arg(&source))?;
    }
    Ok(())
}

fn headers_compile_as_c_and_cxx_without_cuda() -> Result<()> {
    compile_headers("without-cuda", &[], "")
}

fn headers_compile_as_c_and_cxx_with_cuda() -> Result<()> {
    let flags = ["-isystem".into(), nvidia("cu13/include")?];
    compile_headers(
        "with-cuda",
        &flags,
        "cudaError_t f(cudaStream_t s) { return cudaStreamQuery(s); }\n",
    )
}

/// A header's text without its comments.
fn declarations(header: &Path) -> Result<String> {
    let comment = Regex::new(r"(?s)/\*.*?\*/|//[^\n]*")?;
    Ok(comment.replace_all(&fs::read_to_string(header)?, "").into_owned())
}

/// Statements that print the size and fields of each structure that `text` defines.
fn layout_probes(text: &str, field_probe: &str) -> Result<Vec<String>> {
    let structure = Regex::new(r"typedef struct \w* ?\{((?:[^{}]|\{[^{}]*\})*)\} (\w+);")?;
    let inner = Regex::new(r"\{([^{}]*)\} (\w+);")?;
    let fields = |body: &str| find_all(r"(\w+)(?:\[\w+\])?;", body);
    let mut probes = Vec::new();
    for found in structure.captures_iter(text) {
        let (body, name) = (&found[1], &found[2]);
        let mut all = fields(&inner.replace_all(body, ""));
        for part in inner.captures_iter(body) {
            all.extend(fields(&part[1]).iter().map(|field| format!("{}.{field}", &part[2])));
        }
        probes.push(format!("VALUE(sizeof({name})) VALUE(alignof({name}))"));
        probes.extend(all.iter().map(|field| format!("{field_probe}({name}, {field})")));
    }
    Ok(probes)
}

/// Builds and runs `probes` after including `header`, and returns the lines printed.
fn probe(name: &str, folder: PathBuf, header: &str, probes: &[String]) -> Result<Names> {
    let scratch = harness::scratch(name)?;
    let (source, program) = (scratch.join("probes.inc"), scratch.join("probe"));
    fs::write(source, probes.join("\n"))?;
    let mut cxx = tool("c++");
    cxx.args(["-std=c++17", "-w", "-include", header, "-I"]).arg(folder).arg("-I").arg(&scratch);
    cxx.arg("-I").arg(nvidia("cu13/include")?).arg("-I").arg(nvidia("cu13/include/cccl")?);
    run(cxx.arg(harness::root().join("tests/probe.cc")).arg("-o").arg(&program))?;
    let printed = run(&mut harness::within(harness::DEADLINE_SECONDS, program))?;
    Ok(printed.lines().map(str::to_owned).collect())
}

/// The probes are made from NVIDIA's header, so nothing in it can be overlooked.
fn nccl_h_equals_nvidias_in_constants_layouts_and_signatures() -> Result<()> {
    let text = declarations(&nvidia("nccl/include/nccl.h")?)?;
    let enums = find_all(r"typedef enum \{([^}]*)\}", &text).concat();
    let mut values = find_all(r"(?m)^#define (NCCL_\w+) +[^{\s]", &text);
    values.extend(find_all(r"(\w+) *=", &enums));
    values.extend(
        ["NCCL_VERSION(2, 8, 4)", "NCCL_VERSION(2, 9, 6)", "NCCL_VERSION(3, 0, 1)"]
            .map(String::from),
    );
    let functions = find_all(r"(?m)^(?:ncclResult_t|const char\*|void) +(p?nccl\w+)\(", &text);
    let types = find_all(r"[}*] (nccl\w+_t);", &text);
    let initialisers = Regex::new(r"#define (NCCL_\w+) \{[\s\\]*sizeof\((\w+)\)")?;

    let groups: [(Vec<_>, _); 5] = [
        (values.iter().map(|name| format!("VALUE({name})")).collect(), 75),
        (functions.iter().map(|name| format!("FUNCTION({name})")).collect(), 140),
        (types.iter().map(|name| format!("TYPE({name})")).collect(), 15),
        (
            initialisers
                .captures_iter(&text)
                .map(|c| format!("BYTES({}, {})", &c[2], &c[1]))
                .collect(),
            4,
        ),
        (layout_probes(&text, "TYPED_FIELD")?, 65),
    ];
    let mut probes = Vec::new();
    for (group, at_least) in groups {
        ensure!(group.len() >= at_least, "too few found in NVIDIA's header: {group:?}");
        probes.extend(group);
    }
    let theirs = probe("nccl-theirs", nvidia("nccl/include")?, "nccl.h", &probes)?;
    same(&probe("nccl-ours", dist("include")?, "nccl.h", &probes)?, &theirs)
}

fn nccl_properties_h_equals_nvidias_in_layout() -> Result<()> {
    let text = declarations(&nvidia("nccl/include/nccl_device/host.h")?)?;
    let mut probes = layout_probes(&text, "FIELD")?;
    probes.retain(|probe| probe.contains("ncclCommProperties_t"));
    ensure!(probes.len() > 20, "too few found in NVIDIA's header: {probes:?}");
    probes.push("BYTES(ncclCommProperties_t, NCCL_COMM_PROPERTIES_INITIALIZER)".into());
    probes.push("FUNCTION(ncclCommQueryProperties)".into());
    let theirs =
        probe("properties-theirs", nvidia("nccl/include")?, "nccl_device/host.h", &probes)?;
    same(&probe("properties-ours", dist("include")?, "nccl_properties.h", &probes)?, &theirs)
}
