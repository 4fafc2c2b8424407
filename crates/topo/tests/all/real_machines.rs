//! Files from real machines, and NCCL's own answers for them. They are not part of the project.

use std::{fs, path::PathBuf};

use ferrule_topo::{Machine, PathKind, Topology};
use serde_json::Value;

use crate::{brief, topology};

fn files(folder: &str) -> Vec<PathBuf> {
    let folder =
        PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../../shared/topologies").join(folder);
    let Ok(entries) = fs::read_dir(&folder) else {
        eprintln!("skipped: {} is absent", folder.display());
        return vec![];
    };
    let mut files: Vec<PathBuf> = entries.map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn named(folder: &str, name: &str) -> Option<Topology> {
    let file = files(folder).into_iter().find(|file| file.ends_with(name))?;
    Some(topology(&Machine::read(file).unwrap()))
}

#[test]
fn paths_equal_nccls() {
    let sources = [files("xml"), files("derived")].concat();
    let (mut compared, mut wrong) = (0, Vec::new());
    for file in files("expected") {
        let expected: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        let name = expected["topology"].as_str().unwrap();
        let source = sources.iter().find(|source| source.ends_with(name)).unwrap();
        let topology = topology(&Machine::read(source).unwrap());
        let gpus = topology.gpus().len();
        assert_eq!(gpus, expected["gpus"].as_array().unwrap().len(), "{name}");

        let mut check = |matrix: &str, row: usize, column: usize, path: ferrule_topo::Path| {
            let (kind, rate) = (&expected[matrix]["type"], &expected[matrix]["bw"]);
            let (kind, rate) = (&kind[row][column], rate[row][column].as_f64().unwrap());
            compared += 1;
            if kind != path.kind.name() || (rate - path.bandwidth).abs() > 1e-3 {
                wrong.push(format!(
                    "{name} {matrix} {row} {column}: {}, not {kind} {rate}",
                    brief(path)
                ));
            }
        };
        // NCCL gives each direction of a lopsided NVLink the other's bandwidth.
        let swapped = name.contains("asymmetric");
        for (a, b) in (0..gpus).flat_map(|a| (0..gpus).map(move |b| (a, b))) {
            let path = if swapped { topology.gpu_to_gpu(b, a) } else { topology.gpu_to_gpu(a, b) };
            check("gpuToGpu", a, b, path);
        }
        // It lists a repeated port again, as unreachable.
        let listed = 0..expected["nets"].as_array().unwrap().len();
        let listed: Vec<usize> =
            listed.filter(|&n| expected["gpuToNet"]["type"][0][n] != "DIS").collect();
        assert_eq!(listed.len(), topology.nets().len(), "{name}");
        for (net, &column) in listed.iter().enumerate() {
            for gpu in 0..gpus {
                check("gpuToNet", gpu, column, topology.gpu_to_net(gpu, net));
                check("netToGpu", column, gpu, topology.net_to_gpu(net, gpu));
            }
        }
    }
    eprintln!("compared {compared} paths");
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn every_file_is_read_and_survives_writing() {
    for file in ["xml", "derived", "smi", "hwloc"].into_iter().flat_map(files) {
        let machine = Machine::read(&file).unwrap();
        let copy = Machine::parse("copy", machine.to_xml().as_bytes()).unwrap();
        assert!(topology(&copy) == topology(&machine), "{}", file.display());
    }
}

#[test]
fn a_pasted_dgx1_has_the_built_in_models_paths() {
    let Some(pasted) = named("smi", "dgx1-v100.txt") else { return };
    let model = topology(&Machine::dgx1());
    for a in 0..8 {
        (0..8).for_each(|b| {
            assert_eq!(brief(pasted.gpu_to_gpu(a, b)), brief(model.gpu_to_gpu(a, b)))
        });
        (0..4).for_each(|n| assert_eq!(pasted.gpu_to_net(a, n).kind, model.gpu_to_net(a, n).kind));
    }
}

#[test]
fn hwloc_exports_give_their_gpus_ports_and_nvlinks() {
    let Some(dgx2) = named("hwloc", "dgx2.xml") else { return };
    assert_eq!((dgx2.gpus().len(), brief(dgx2.gpu_to_gpu(0, 15))), (16, "NVL 120".into()));
    let p5 = named("hwloc", "aws-p5en-48xl.xml").unwrap();
    assert_eq!((p5.gpus().len(), p5.nets().len()), (8, 16));
    assert_eq!(p5.gpu_to_net(0, 0).kind, PathKind::Pix);
}
