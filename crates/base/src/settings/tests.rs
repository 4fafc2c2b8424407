use super::*;
use crate::{Algorithm, Collective, Protocol};
use std::path::Path;

fn read(pairs: &[(&str, &str)]) -> Result<(Settings, Vec<String>), Invalid> {
    let mut variables = Variables::default();
    pairs.iter().for_each(|(name, value)| variables.set(name, value));
    Settings::new(variables)
}

fn algorithms(text: &str, collective: Collective) -> Vec<Algorithm> {
    let allowed = read(&[("NCCL_ALGO", text)]).unwrap().0.allowed();
    Algorithm::ALL.into_iter().filter(|&each| allowed.algorithm(collective, each)).collect()
}

#[test]
fn lists_select_exclude_and_differ_by_collective() {
    use {Algorithm::*, Collective::*};
    assert_eq!(algorithms("", AllReduce), Algorithm::ALL);
    assert_eq!(algorithms(" ring , TREE ", AllReduce), [Ring, Tree]);
    assert_eq!(algorithms("^Direct,NVLS,CollNet", AllReduce), [Ring, Tree, Pat, Hierarchical]);
    let mixed = "ring;allreduce:^ring,pat; broadcast : auto;";
    assert_eq!(algorithms(mixed, Reduce), [Ring]);
    assert_eq!(algorithms(mixed, AllReduce)[..4], [Tree, OneShot, TwoShot, Hierarchical]);
    assert_eq!(algorithms(mixed, Broadcast), Algorithm::ALL);
    let allowed = read(&[("NCCL_PROTO", "allreduce:^LL")]).unwrap().0.allowed();
    assert!(!allowed.protocol(AllReduce, Protocol::LowLatency));
    assert!(allowed.protocol(Reduce, Protocol::LowLatency));
}

#[test]
fn strict_settings_refuse_bad_values_by_name() {
    for (name, value) in [
        ("NCCL_ALGO", "Rnig"),
        ("NCCL_ALGO", "allreduce:ring;tree"),
        ("NCCL_PROTO", "allreduc:LL"),
        ("FERRULE_DEVICE", "gpu"),
        ("FERRULE_DETERMINISTIC", "2"),
        ("FERRULE_PORT_RANGE", "9-1"),
    ] {
        let message = read(&[(name, value)]).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("{name}={value} is not valid: it takes ")),
            "{message}"
        );
    }
}

#[test]
fn nccl_settings_forgive_bad_values_with_a_warning() {
    let (settings, warnings) =
        read(&[("NCCL_BUFFSIZE", "4M"), ("NCCL_TIMEOUT", "-1"), ("NCCL_ALGO", "nvls")]).unwrap();
    assert_eq!((settings.buffer_bytes, settings.timeout), (None, None));
    assert_eq!(settings.variables().get("NCCL_BUFFSIZE"), None);
    for named in ["NCCL_BUFFSIZE=4M", "NCCL_TIMEOUT=-1", "asks for NVLS"] {
        assert_eq!(warnings.iter().filter(|w| w.contains(named)).count(), 1, "{warnings:?}");
    }
    assert!(read(&[("NCCL_ALGO", "^NVLS")]).unwrap().1.is_empty());
}

#[test]
fn files_read_alike_however_they_were_saved() {
    let clean = "NCCL_ALGO=Ring\nNCCL_SOCKET_IFNAME==eth0\n";
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{clean}").encode_utf16().flat_map(unit).collect::<Vec<u8>>()
    };
    for bytes in [
        clean.into(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into(),
        clean.replace('\n', "\r").into(),
        "# mine\n\n\texport NCCL_ALGO = 'Ring' # why\nNCCL_SOCKET_IFNAME=\"=eth0\"".into(),
        format!("NCCL_ALGO=Tree\n{}", clean.replace('\n', "\t# why\n")).into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        let mut variables = Variables::default();
        variables.add_text(Path::new("nccl.conf"), &bytes);
        let found: Vec<_> = variables.iter().map(|(name, v)| (name, v.value.as_str())).collect();
        assert_eq!(found, [("NCCL_ALGO", "Ring"), ("NCCL_SOCKET_IFNAME", "=eth0")]);
        assert!(variables.problems().is_empty());
    }
}

#[test]
fn a_file_yields_to_what_is_set_and_names_its_bad_lines() {
    let mut variables = Variables::default();
    variables.set("NCCL_ALGO", "Tree");
    variables
        .add_text(Path::new("nccl.conf"), b"NCCL_ALGO=Ring\r\nNCCL_DEBUG INFO\r\nNCCL_PROTO=LL");
    assert_eq!(
        (variables.get("NCCL_ALGO"), variables.get("NCCL_PROTO")),
        (Some("Tree"), Some("LL"))
    );
    assert_eq!(variables.problems(), ["nccl.conf:2: expected NAME=VALUE; ignored"]);
}

#[test]
fn variables_are_judged_and_slips_get_a_suggestion() {
    let suggests = |name: &str| Verdict::Unknown(Some(name.into()));
    assert_eq!(Verdict::of("NCCL_DEBUG", "info"), Verdict::Used);
    assert_eq!(Verdict::of("NCCL_NVLS_ENABLE", "0"), Verdict::Ignored);
    assert!(matches!(Verdict::of("NCCL_DEBUG", "loud"), Verdict::Invalid(_)));
    assert_eq!(Verdict::of("NCCL_SOCKET_IFNAMES", "lo"), suggests("NCCL_SOCKET_IFNAME"));
    assert_eq!(Verdict::of("nccl_debug", "INFO"), suggests("NCCL_DEBUG"));
    assert_eq!(Verdict::of("NCCL_DETERMINISTIC", "1"), suggests("FERRULE_DETERMINISTIC"));
    assert_eq!(Verdict::of("NCCL_SOMETHING_ELSE", "1"), Verdict::Unknown(None));
}
