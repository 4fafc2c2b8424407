//! `ferrule topo` and `ferrule plan`.

use std::{fs, io::Write, path::Path, process::Stdio};

use ferrule_topo::{Machine, xml};
use serde_json::{Value, json};

use crate::{ferrule, finish, folder, run};

fn report(arguments: &str) -> Value {
    run(&mut ferrule(&format!("{arguments} --json"))).json()
}

#[test]
fn topo_json_has_the_promised_shape() {
    let topo = report("topo dgx1 --gpus 3,0");
    assert_eq!(
        (&topo["gpus"][1]["rank"], &topo["gpus"][1]["busid"]),
        (&json!(3), &json!("0000:41:00.0"))
    );
    assert_eq!(topo["nets"][2]["dev"], 2);
    let cell = |cell: &Value| (cell["kind"].to_string(), cell["bandwidth"].as_f64().unwrap());
    assert_eq!(cell(&topo["gpu_to_gpu"][0][0]), ("\"LOC\"".into(), 5000.0));
    assert_eq!(cell(&topo["gpu_to_gpu"][0][1]), ("\"NVL\"".into(), 40.0));
    assert_eq!(cell(&topo["gpu_to_net"][1][3]), ("\"SYS\"".into(), 6.0));
}

#[test]
fn this_machine_can_always_be_shown() {
    assert!(run(&mut ferrule("topo")).text().contains("CPU "));
    assert!(report("topo")["gpus"].is_array());
}

#[test]
fn a_matrix_can_be_piped_in() {
    let mut child = ferrule("topo -").stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"GPU0 X NV2 0-7\nGPU1 NV2 X 0-7\n").unwrap();
    let text = finish(child).text();
    assert!(text.contains("NVL 40") && text.contains("Note: assumed 20 GB/s an NVLink"), "{text}");
}

#[test]
fn settings_change_the_paths() {
    let kind = |name, value, matrix: &str, column: usize| {
        run(ferrule("topo dgx-h100 --json").env(name, value)).json()[matrix][0][column]["kind"]
            .clone()
    };
    assert_eq!(kind("NCCL_PXN_DISABLE", "0", "gpu_to_net", 7), "PXN");
    assert_eq!(kind("NCCL_PXN_DISABLE", "1", "gpu_to_net", 7), "SYS");
    assert_eq!(kind("NCCL_NET_GDR_LEVEL", "loc", "gpu_to_net", 0), "PHB");
    assert_eq!(kind("NCCL_P2P_LEVEL", "0", "gpu_to_gpu", 1), "PHB");
}

#[test]
fn probed_gpus_under_their_skeleton_have_the_models_paths() {
    let file = folder("skeleton").join("skeleton.xml");
    let xml = Machine::dgx1().to_xml();
    let bare = xml
        .lines()
        .filter(|line| !["gpu", "nvlink", "nic", "net "].iter().any(|tag| line.contains(tag)));
    fs::write(&file, String::from_iter(bare)).unwrap();
    let mut probe = ferrule("topo --json");
    probe.envs(ferrule_cuda_sim::environment().unwrap()).env("FERRULE_SIM_TOPOLOGY", "dgx1");
    let (probed, model) = (run(probe.env("NCCL_TOPO_FILE", &file)).json(), report("topo dgx1"));
    assert_eq!((&probed["gpus"], &probed["gpu_to_gpu"]), (&model["gpus"], &model["gpu_to_gpu"]));
}

#[test]
fn plan_json_has_the_promised_shape_and_the_files_ranks() {
    let plan = report("plan dgx1 --gpus 4-7");
    let rings = plan["rings"].as_array().unwrap();
    for ring in rings {
        let mut order: Vec<u32> = serde_json::from_value(ring["order"].clone()).unwrap();
        order.sort_unstable();
        assert_eq!(order, [4, 5, 6, 7]);
    }
    assert_eq!(rings.iter().map(|ring| ring["bandwidth"].as_f64().unwrap()).sum::<f64>(), 80.0);
    assert_eq!((&plan["ring_bandwidth"], &plan["bound"]), (&json!(80.0), &json!(80.0)));
    assert!(plan["search_ms"].is_f64());
}

#[test]
fn faults_show_what_is_lost() {
    let cases = [
        ("dgx1 --fail-link 2-3", 120.0, 100.0),
        ("dgx1 --fail-link 2-3 --fail-link 3-2", 120.0, 80.0),
        ("dgx-a100 --fail-link 5-switch", 240.0, 220.0),
        ("dgx-a100 --nodes 4 --fail-nic mlx5_3 --fail-nic 0", 192.0, 144.0),
        ("pcie --narrow-pcie gpu3=x4", 22.0, 6.0),
    ];
    for (arguments, before, after) in cases {
        let plan = report(&format!("plan {arguments}"));
        assert_eq!(
            (&plan["healthy_ring_bandwidth"], &plan["ring_bandwidth"]),
            (&json!(before), &json!(after))
        );
    }
    let text = run(&mut ferrule("plan dgx1 --fail-link 0-1")).text();
    assert!(text.contains("GPU 0 ↔ GPU 1: NVL 20 becomes NVB 20 through GPU 2"), "{text}");
    assert!(text.contains("set by the NVLinks out of GPU 0"), "{text}");
}

#[test]
fn predictions_rise_toward_the_rings_bandwidth_and_obey_settings() {
    let plan = run(ferrule("plan dgx-h100 --nodes 1024 --json").env("NCCL_ALGO", "Ring")).json();
    let rows = plan["predictions"].as_array().unwrap();
    let bus = Vec::from_iter(rows.iter().map(|row| row["bus_bandwidth"].as_f64().unwrap()));
    assert!(
        bus.is_sorted() && bus[bus.len() - 1] <= plan["ring_bandwidth"].as_f64().unwrap(),
        "{bus:?}"
    );
    assert!(rows.len() > 4 && rows.iter().all(|row| row["algorithm"] == "Ring"));
}

#[test]
fn a_plan_that_relays_says_so_and_can_be_had_without() {
    let text = |arguments| run(&mut ferrule(arguments)).text();
    let relayed = text("plan dgx1 --gpus 0,1,4");
    assert!(relayed.contains("-NVB→") && relayed.contains("--no-relay"), "{relayed}");
    let plain = text("plan dgx1 --gpus 0,1,4 --no-relay");
    assert!(!plain.contains("NVB") && !plain.contains("--no-relay"), "{plain}");
}

#[test]
fn a_graph_file_replaces_the_search() {
    let file = folder("graph").join("graph.xml");
    fs::write(&file, run(&mut ferrule("plan dgx1 --fail-link 2-3 --xml")).text()).unwrap();
    let forced = run(ferrule("plan dgx1 --json").env("NCCL_GRAPH_FILE", &file)).json();
    assert_eq!(forced["rings"], report("plan dgx1 --fail-link 2-3")["rings"]);
}

#[test]
fn bad_input_is_named_with_status_2() {
    let folder = folder("bad-topo");
    fs::write(folder.join("bad.xml"), "<system>\n<cpu numaid='zero'/>\n</system>").unwrap();
    fs::write(folder.join("empty.xml"), "<system><cpu numaid='0'/></system>").unwrap();
    let cases = [
        ("topo bad.xml", "bad.xml: line 2: numaid=\"zero\""),
        ("topo absent.xml", "cannot read absent.xml"),
        ("topo dgx9", "the built-in models are dgx1"),
        ("topo dgx1 --json --svg", "only one format"),
        ("topo empty.xml --svg empty.xml", "would be overwritten"),
        ("plan empty.xml", "no GPU to plan for"),
        ("plan dgx1 --gpus 0,8", "there is no GPU 8"),
        ("plan dgx1 --gpus 0-4000000000", "there is no GPU 8"),
        ("plan dgx1 --gpus 1,1", "GPU 1 is listed twice"),
        ("plan dgx1 --gpus a", "not a rank"),
        ("plan dgx1 --fail-link 0-5", "no NVLink left between GPUs 0 and 5"),
        ("plan dgx1 --fail-link 7", "expected two ranks"),
        ("plan dgx-a100 --fail-link 0-1", "try --fail-link 0-switch"),
        ("plan dgx1 --fail-nic eth9", "no such port"),
        ("plan dgx1 --narrow-pcie gpu0=0", "cannot be narrowed to 0"),
        ("plan pcie --nodes 2 --fail-nic 0 --fail-nic 1", "no network port"),
        ("plan dgx1 --nodes 0", "--nodes"),
        ("plan dgx1 --nodes 4000000000", "the limit is"),
    ];
    for (arguments, words) in cases {
        let ended = run(ferrule(arguments).current_dir(&folder));
        assert!(ended.status == Some(2) && ended.stderr.contains(words), "{arguments}: {ended:?}");
        assert_eq!(ended.stdout, "");
    }
}

#[test]
fn names_stay_text_in_every_format() {
    let (folder, mut machine) = (folder("names"), Machine::dgx1());
    machine.name = Some("</text><script/>\"];\\N&lt;\n".into());
    machine.cpus[0].devices[0].children[2].ports[0].name = "<b>\"\u{9b}2J".into();
    let input = machine.to_xml();
    fs::write(folder.join("in.xml"), &input).unwrap();
    let output = |arguments| run(ferrule(arguments).current_dir(&folder)).text();

    // The file after the flag is the input.
    let svg = xml::parse(output("plan --svg in.xml").as_bytes()).unwrap();
    assert_eq!(fs::read_to_string(folder.join("in.xml")).unwrap(), input);
    let plain = |shape: &xml::Element| shape.children.is_empty() && shape.name != "script";
    assert!(svg.name == "svg" && svg.children.iter().all(plain));
    assert!(output("plan in.xml --dot").contains(r#"label="</text><script/>\"];\\N&amp;lt;"#));
    assert_eq!(output("topo in.xml --xml"), input);
    assert!(output("topo in.xml --svg out.svg").chars().all(|c| c == '\n' || !c.is_control()));
    assert!(fs::read_to_string(folder.join("out.svg")).unwrap().contains("&lt;b&gt;"));
}

/// `UPDATE_DOCS=1` draws them anew.
#[test]
fn the_manuals_pictures_are_current() {
    let pictures = [
        ("dgx1-rings.svg", "plan dgx1 --fail-link 2-3 --svg"),
        ("dgx-a100-rings.svg", "plan dgx-a100 --nodes 4 --fail-nic 3 --svg"),
    ];
    for (name, arguments) in pictures {
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/images").join(name);
        let drawn = run(&mut ferrule(arguments)).text();
        if std::env::var_os("UPDATE_DOCS").is_some() {
            fs::write(&file, &drawn).unwrap();
        }
        assert!(fs::read_to_string(&file).unwrap() == drawn, "{name} is stale; set UPDATE_DOCS=1");
    }
}
