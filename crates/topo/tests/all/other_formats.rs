//! Pasted `nvidia-smi topo -m`, and hwloc's XML.

use ferrule_topo::{Machine, NvLink, NvPeer};

use crate::{HWLOC, MATRIX, brief, has_note, parse, topology};

fn refusal(text: &str) -> String {
    Machine::parse("f", text.as_bytes()).unwrap_err().to_string()
}

#[test]
fn a_matrix_gives_a_machine_with_the_same_distances() {
    let machine = parse(MATRIX);
    let graph = topology(&machine);
    let kinds = |path: &dyn Fn(usize) -> ferrule_topo::Path| {
        Vec::from_iter((0..4).map(|gpu| path(gpu).kind.name()))
    };
    assert_eq!(kinds(&|gpu| graph.gpu_to_gpu(0, gpu)), ["LOC", "NVL", "SYS", "SYS"]);
    assert_eq!(kinds(&|gpu| graph.gpu_to_gpu(2, gpu)), ["SYS", "SYS", "LOC", "PIX"]);
    assert_eq!(kinds(&|gpu| graph.net_to_gpu(0, gpu)), ["PIX", "PXB", "SYS", "SYS"]);
    assert_eq!(kinds(&|gpu| graph.net_to_gpu(1, gpu)), ["SYS", "SYS", "PHB", "PHB"]);
    assert_eq!(brief(graph.gpu_to_gpu(0, 1)), "NVL 240");
    assert_eq!(graph.nets()[1].port.name, "mlx5_3");
    assert!(has_note(&machine, "assumed 20 GB/s an NVLink") && has_note(&machine, "Gb/s ports"));
}

#[test]
fn pasted_matrices_read_alike() {
    let forms = [
        MATRIX.replace('\t', "    "),
        MATRIX.replace('\t', "\u{a0} "),
        MATRIX.replace('\t', " | "),
        MATRIX.replace('\n', "\n> "),
        MATRIX.replace('\n', "\n[rank0] 12:00:01 "),
        MATRIX.replacen("GPU0", "[4mGPU0", 1).replacen(" ID", " ID[0m", 1),
        MATRIX.split_once('\n').unwrap().1.into(),
        format!("root@gpu0:~# nvidia-smi topo -m\n{MATRIX}root@gpu0:~# "),
    ];
    for (index, form) in forms.iter().enumerate() {
        assert_eq!(parse(form), parse(MATRIX), "form {index}");
    }
}

#[test]
fn more_nvlinks_than_a_gpu_has_mean_a_switch() {
    let first_links = |gpus: usize, cell: &str| {
        let row = |row| {
            format!(
                "GPU{row} {}\n",
                Vec::from_iter((0..gpus).map(|at| if at == row { "X" } else { cell })).join(" ")
            )
        };
        let machine = parse(&String::from_iter((0..gpus).map(row)));
        let (.., gpu) = machine.gpus().next().unwrap();
        (
            gpu.sm,
            gpu.nvlinks.len(),
            gpu.nvlinks.contains(&NvLink { peer: NvPeer::Switch, count: 18 }),
        )
    };
    assert_eq!(first_links(8, "NV18"), (90, 1, true));
    assert_eq!(first_links(4, "NV4"), (80, 3, false));
}

#[test]
fn a_damaged_matrix_is_refused_with_its_line() {
    let without = |label: &str| {
        String::from_iter(MATRIX.split_inclusive('\n').filter(|line| !line.starts_with(label)))
    };
    let cases = [
        (without("GPU1"), "line 3: row GPU2 should have its one X in column 2"),
        (without("NIC1\t"), "line 6: the matrix has 6 columns but ends after 5 rows"),
        (MATRIX.replacen("PXB", "PXQ", 1), "line 3: row GPU1 has \"PXQ\""),
        (MATRIX.replacen("PXB\t", "", 1), "line 3: row GPU1 has 5 cells where the first row has 6"),
        (MATRIX.replacen("NV12", "NV4", 1), "line 3: row GPU1 and row GPU0 disagree"),
        (MATRIX.repeat(2), "line 20: row GPU0 is already on line 2"),
        (MATRIX.lines().next().unwrap().into(), "line 1: the matrix has a header but no rows"),
    ];
    for (text, expected) in cases {
        assert!(refusal(&text).starts_with(&format!("f: {expected}")), "{}", refusal(&text));
    }
}

#[test]
fn hwloc_gives_the_tree_the_rates_and_the_nvlinks() {
    let machine = parse(HWLOC);
    let graph = topology(&machine);
    assert_eq!(Vec::from_iter(graph.gpus().iter().map(|gpu| gpu.gpu.sm)), [80, 80]);
    assert_eq!(Vec::from_iter(machine.ports().map(|port| &port.name)), ["mlx5_0"]);
    assert_eq!(brief(graph.gpu_to_gpu(0, 1)), "NVL 240");
    // The card's own link is wider than the switch's port.
    assert_eq!(brief(graph.gpu_to_net(0, 0)), "PIX 12");
    assert!(has_note(&machine, "assumed 100 Gb/s with GPUDirect"));

    let blind = parse(&HWLOC.replace("NVLinkBandwidth", "Other"));
    assert_eq!(brief(topology(&blind).gpu_to_gpu(0, 1)), "SYS 22");
    assert!(has_note(&blind, "no NVLinks"));
    assert!(
        refusal(&HWLOC.replace("300000 300000", "300000")).contains("line 40: NVLinkBandwidth")
    );
}
