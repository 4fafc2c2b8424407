//! The validator objects to faults planted in good plans.

use ferrule_graph::plan::{NodePlan, Ports, validate};
use ferrule_topo::Machine;

use super::planned;

fn objection(machine: &Machine, hosts: usize, spoil: impl FnOnce(&mut NodePlan)) -> String {
    let (topology, mut host) = planned(machine, hosts);
    spoil(&mut host.nodes[0]);
    validate(&topology, &host).expect_err("the fault went unseen").to_string()
}

#[test]
fn overfull_links_are_named() {
    let dgx1 = Machine::dgx1();
    let one_more = objection(&dgx1, 1, |node| node.rings.list.push(node.rings.list[0].clone()));
    assert!(one_more.contains("on the NVLink link from GPU"), "{one_more}");
    assert!(objection(&dgx1, 1, |node| node.trees.width *= 1.01).contains("trees put"));
    assert!(objection(&dgx1, 4, |node| node.rings.width *= 1.01).contains("PCIe"));
    assert!(
        objection(&Machine::dgx_h100(), 4, |node| node.trees.width *= 1.01).contains("trees put")
    );
}

#[test]
fn malformed_channels_are_named() {
    let dgx1 = Machine::dgx1();
    assert!(objection(&dgx1, 1, |node| node.rings.list[1].order[3] = 0).contains("ring 1 visits"));
    assert!(objection(&dgx1, 1, |node| node.trees.list.clear()).contains("0 tree channels"));
    assert!(
        objection(&dgx1, 4, |node| node.rings.list[1].ports = None).contains("no network port")
    );
    let unknown = Some(Ports { entry: 0, exit: 9 });
    assert!(
        objection(&dgx1, 4, |node| node.rings.list[0].ports = unknown).contains("does not have")
    );
    assert!(
        objection(&dgx1, 4, |node| node.collnet = node.trees.clone()).contains("without CollNet")
    );
}
