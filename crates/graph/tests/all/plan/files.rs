//! Graph files.

use std::{fs, path::Path};

use ferrule_graph::plan::validate;
use ferrule_topo::Machine;

use super::{planned, split_host};

fn ring_file(devs: &[u32]) -> String {
    let gpus: String = devs.iter().map(|dev| format!("<gpu dev='{dev}'/>\n")).collect();
    format!(
        "<graphs>\n<graph id='0' nchannels='1' speedintra='999'>\n<channel>\n{gpus}</channel></graph></graphs>"
    )
}

#[test]
fn a_dump_reads_back_as_the_same_plan() {
    for (machine, hosts) in [(Machine::dgx1(), 1), (Machine::dgx1(), 4), (split_host(), 1)] {
        let (topology, host) = planned(&machine, hosts);
        let text = host.to_graph_xml(&topology);
        assert_eq!(host.with_graph_xml(&topology, "dump", text.as_bytes()).unwrap(), host);
    }
}

#[test]
fn a_files_rings_replace_ours_at_the_width_that_the_links_have() {
    let (topology, host) = planned(&Machine::dgx1(), 1);
    let text = ring_file(&[0, 1, 2, 3, 7, 6, 5, 4]);
    let forced = host.with_graph_xml(&topology, "g.xml", text.as_bytes()).unwrap();
    validate(&topology, &forced).unwrap();
    let node = &forced.nodes[0];
    assert_eq!(
        (&node.rings.list[0].order[..], node.rings.bandwidth()),
        (&[0, 1, 2, 3, 7, 6, 5, 4][..], 20.0)
    );
    assert_eq!(node.trees, host.nodes[0].trees);
}

#[test]
fn a_file_for_another_job_is_refused_with_its_line() {
    let refusal = |hosts, text: String| {
        let (topology, host) = planned(&Machine::dgx1(), hosts);
        host.with_graph_xml(&topology, "g.xml", text.as_bytes()).unwrap_err().to_string()
    };
    assert_eq!(refusal(1, ring_file(&[0, 9])), "g.xml: line 5: GPU 9 is not among this job's GPUs");
    assert!(
        refusal(1, ring_file(&[0, 1, 1]))
            .starts_with("g.xml: line 3: this channel visits [0, 1, 1]")
    );
    assert!(refusal(2, ring_file(&[0, 1, 2, 3, 4, 5, 6, 7])).contains("has no network port"));
    assert!(
        refusal(1, ring_file(&[0]).replace("nchannels='1'", "nchannels='2'"))
            .contains("line 2: nchannels")
    );
    assert!(refusal(1, "<system/>".into()).contains("not <graphs>"));
}

#[test]
fn nccls_own_dumps_are_read() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/topologies");
    if !folder.exists() {
        return eprintln!("skipped: {} is absent", folder.display());
    }
    let dumps = [
        ("dgx1-v100-8gpu-cube-mesh", 1, 120.0),
        ("rtx3090-8gpu-pcie-ib", 2, 7.0),
        ("azure-ncv4-a100-pcie-4gpu", 1, 12.0),
    ];
    for (name, hosts, bandwidth) in dumps {
        let (topology, host) =
            planned(&Machine::read(folder.join(format!("xml/{name}.xml"))).unwrap(), hosts);
        let text = fs::read(folder.join(format!("graphs/{name}.xml"))).unwrap();
        let forced = host.with_graph_xml(&topology, name, &text).unwrap();
        validate(&topology, &forced).unwrap();
        assert_eq!(forced.nodes[0].rings.bandwidth(), bandwidth, "{name}");
    }
}
