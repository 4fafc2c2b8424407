//! Files as people save them, broken ones, and the limits.

use ferrule_topo::{Error, MAX_DEVICES, MAX_FILE_BYTES, Machine};

use crate::{HWLOC, MATRIX, brief, has_note, parse, topology};

fn refusal(bytes: impl AsRef<[u8]>) -> String {
    Machine::parse("f", bytes.as_ref()).unwrap_err().to_string()
}

fn in_cpu(body: &str) -> String {
    format!("<system version='1'>\n<cpu numaid='0' arch='arm64'>\n{body}\n</cpu>\n</system>\n")
}

#[test]
fn every_way_of_saving_gives_the_clean_files_machine() {
    for clean in [Machine::dgx1().to_xml(), MATRIX.into(), HWLOC.into()] {
        let utf16 = |bom: &str, unit: fn(u16) -> [u8; 2]| {
            format!("{bom}{clean}").encode_utf16().flat_map(unit).collect()
        };
        let forms: [Vec<u8>; 12] = [
            format!("\u{feff}{clean}").into(),
            clean.replace('\n', "\r\n").into(),
            clean.replace('\n', "\r").into(),
            clean.replace('\n', "  \n\n").into(),
            clean.replace('\n', "\u{1b}[0m\n\u{1b}[1;32m").into(),
            format!("me@box:~$ cat topo\n{clean}me@box:~$ ").into(),
            format!("```text\n{clean}```\n").into(),
            [b"caf\xe9$ cat topo\n", clean.as_bytes()].concat(),
            utf16("\u{feff}", u16::to_le_bytes),
            utf16("\u{feff}", u16::to_be_bytes),
            utf16("", u16::to_le_bytes),
            utf16("", u16::to_be_bytes),
        ];
        for (index, form) in forms.iter().enumerate() {
            assert_eq!(Machine::parse("f", form).unwrap(), parse(&clean), "form {index}");
        }
    }
}

#[test]
fn xml_that_nccl_itself_rejects_is_read() {
    let clean = Machine::dgx1().to_xml().replace(":81:", ":8a:");
    let forms = [
        clean.replace("  ", "\t"),
        clean.replace("\" ", "\"\n "),
        clean.replace('"', "'"),
        clean.replace('\n', ""),
        clean.replacen(":8a:", ":8A:", 2),
        clean.replace("target=\"0000:", "target=\"00000000:"),
        clean.replace("<nic>", "<!-- a -- <gpu/> --><nic><future x='1'/>"),
        clean.replace("8.0 GT/s PCIe", "8 GT/s"),
        format!("\n<?xml version=\"1.0\" encoding=\"UTF-16\"?>\n{clean}"),
    ];
    for (index, form) in forms.iter().enumerate() {
        assert_eq!(parse(form), parse(&clean), "form {index}");
    }
}

#[test]
fn a_broken_file_gets_its_name_line_and_cause() {
    let card = |gpu: &str| in_cpu(&format!("<pci busid='0000:01:00.0'>\n{gpu}\n</pci>"));
    let gpu = "<gpu dev='0' sm='80' rank='0'/>";
    let twice = format!("<pci busid='1:0.0'>{gpu}</pci>\n<pci busid='2:0.0'>{gpu}</pci>");
    let cases = [
        (String::new(), "line 1: the file is empty"),
        ("hello".into(), "line 1: unknown format"),
        ("<html/>".into(), "line 1: the root element is <html>"),
        ("<graphs/>".into(), "line 1: this is a graph file"),
        ("<system version='2'/>".into(), "line 1: version 2"),
        ("<system>\n<cpu numaid='0'>\n".into(), "line 3: the file ends inside the <cpu> of line 2"),
        (in_cpu("</pci>"), "line 3: </pci> comes while the <cpu> of line 2 is open"),
        (in_cpu("<pci busid=1/>"), "line 3: in <pci>: broken attribute"),
        (in_cpu("<pci/>"), "line 3: <pci> has no busid"),
        (in_cpu("<pci busid='x'/>"), "line 3: busid=\"x\" in <pci> is not a PCI address"),
        (in_cpu(gpu), "line 3: <gpu> cannot be directly inside <cpu>"),
        (in_cpu(&twice), "line 4: rank 0 is already on line 3"),
        (in_cpu("").repeat(2), "line 6: a second <system>"),
        (card("<gpu dev='0' rank='0'/>"), "line 4: <gpu> has no sm"),
        (card("<gpu dev='0' rank='0' sm='8O'/>"), "line 4: sm=\"8O\" in <gpu> is not a valid"),
        (card("<gpu><nvlink count='-1' tclass='0x068000'/></gpu>"), "line 4: count=\"-1\""),
        (card("<nic><net dev='0' latency='NaN'/></nic>"), "line 4: latency=\"NaN\""),
    ];
    for (text, expected) in cases {
        let message = refusal(&text);
        assert!(message.starts_with(&format!("f: {expected}")), "{message}\n{text}");
    }
    assert!(refusal(b"\x1f\x8b\x08").contains("compressed"));
    assert!(refusal(b"\x7fELF\x02\0\0\x01").contains("binary"));
    assert!(matches!(Machine::read("/nonexistent/topo.xml"), Err(Error::Io { .. })));
}

#[test]
fn the_limits_hold_exactly() {
    let nested = |depth| in_cpu(&("<pci busid='1:0.0'>".repeat(depth) + &"</pci>".repeat(depth)));
    parse(&nested(62));
    assert!(refusal(nested(63)).contains("nest deeper than 64"));
    let cards = |count| in_cpu(&"<pci busid='1:0.0'/>".repeat(count));
    parse(&cards(MAX_DEVICES - 1));
    assert!(refusal(cards(MAX_DEVICES)).contains("more than 4096 devices"));
    assert!(refusal(vec![b' '; MAX_FILE_BYTES + 1]).contains("larger than 16 MiB"));
    let endless = Machine::read_from("f", std::io::repeat(b'<')).unwrap_err();
    assert!(endless.to_string().contains("larger than 16 MiB"));
}

#[test]
fn declared_entities_are_never_expanded() {
    for declaration in ["\"boom\"", "SYSTEM \"other.xml\""] {
        let body = in_cpu("<nic><net dev='0' name='&a;'/></nic>");
        let message = refusal(format!("<!DOCTYPE system [<!ENTITY a {declaration}>]>\n{body}"));
        assert_eq!(message, "f: line 4: in <net>: the entity &a; is not expanded");
    }
}

#[test]
fn what_is_written_reads_back_and_keeps_to_nccls_dialect() {
    for name in Machine::BUILT_IN {
        let mut machine = Machine::built_in(name).unwrap();
        machine.name = Some("<a href=\"x\">R&D's\n\tbox</a> &amp; é".into());
        let text = machine.to_xml();
        assert_eq!(parse(&text), machine);
        let one_tag = |line: &str| line.matches(['<', '>']).count() == 2;
        assert!(text.starts_with("<system") && !text.contains('\t') && text.lines().all(one_tag));
        machine.name = Some("&".repeat(300));
        assert!(machine.to_xml().lines().next().unwrap().len() < 255 + 30);
    }
}

#[test]
fn gaps_get_defaults_and_notes() {
    let machine = parse(&in_cpu(
        "<pci busid='1:0.0' link_speed='' link_width='0'><gpu dev='0' sm='80' rank='0'/></pci>
         <pci busid='2:0.0' link_speed='16.0 GT/s'><gpu dev='1' sm='80'/></pci>
         <nic><net dev='0' speed='-1'/><net dev='0' speed='400000'/><net name='no dev'/>
              <net dev='1' net='0'/></nic>",
    ));
    let graph = topology(&machine);
    assert_eq!((graph.gpus().len(), graph.nets().len()), (1, 1));
    assert_eq!(brief(graph.gpu_to_net(0, 0)), "PHB 1.25");
    let rates = Vec::from_iter(machine.devices().map(|(_, pci)| pci.link.bandwidth()));
    assert_eq!(rates, [12.0, 24.0]);
    assert!(["no rank", "generation 3", "10 Gb/s"].iter().all(|words| has_note(&machine, words)));
}

#[test]
fn mutated_files_never_cause_a_panic() {
    const SPLINTERS: &[&str] = &[
        "",
        "0",
        "1",
        "-1",
        "4294967295",
        "99999999999999999999",
        "1e308",
        "NaN",
        "é",
        "\"",
        "<",
        "/>",
        "&",
        "\n",
        "X",
        "NV255",
        "SYS",
        "GPU1",
        "0x068001",
        "0000:11:00.0",
        "1\" mlopart=\"1",
    ];
    let samples =
        [Machine::dgx1().to_xml(), Machine::dgx_h100().to_xml(), MATRIX.into(), HWLOC.into()];
    let (mut random, mut read) = (fastrand::Rng::with_seed(4), 0);
    for _ in 0..4000 {
        let sample = &samples[random.usize(..samples.len())];
        let separators = [&['\n'][..], &['"', '\t'], &[' ', '=', ':']][random.usize(..3)];
        let mut pieces: Vec<String> = sample.split_inclusive(separators).map(Into::into).collect();
        for _ in 0..random.usize(1..4) {
            let (a, b) = (random.usize(..pieces.len()), random.usize(..pieces.len()));
            let end = String::from_iter(pieces[a].chars().last());
            match random.usize(..4) {
                0 => pieces.swap(a, b),
                1 => pieces.insert(a, pieces[b].clone()),
                2 => pieces[a].clear(),
                _ => pieces[a] = SPLINTERS[random.usize(..SPLINTERS.len())].to_owned() + &end,
            }
        }
        let mut bytes = pieces.concat().into_bytes();
        match (random.usize(..8), random.usize(..bytes.len())) {
            (0, at) => bytes.truncate(at),
            (1, at) => bytes[at] = random.u8(..),
            _ => {}
        }
        match Machine::parse("f", &bytes) {
            Err(error) => assert!(error.to_string().starts_with("f: line "), "{error}"),
            Ok(machine) => {
                read += 1;
                let graph = topology(&machine.overlaid(&parse(&machine.to_xml())));
                for gpu in graph.groups().concat() {
                    assert!(graph.gpu_to_gpu(0, gpu).bandwidth.is_finite());
                    assert!(graph.net_for(gpu, 1).is_none_or(|net| net < graph.nets().len()));
                }
            }
        }
    }
    assert!((400..3600).contains(&read), "{read} were read, which tests too little of one kind");
}
