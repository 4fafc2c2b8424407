//! One thread's instructions, against values worked out from the PTX manual.

use crate::harness::*;

#[test]
fn each_opcode_gives_the_documented_bits() {
    case().run(|| {
        use CUdevice_attribute::*;
        let attribute = |name| get!(|out| cuDeviceGetAttribute(out, name, 0)) as u32;
        let sm = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
            + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
        let (scratch, result) = (upload(&[0; 8]), upload(&[0]));
        let mut wrong = Vec::new();
        for line in include_str!("opcodes.txt").lines().filter(|line| line.contains(" => ")) {
            let (code, outcome) = line.split_once(" => ").unwrap();
            let (register, expected) = outcome.split_once(' ').unwrap();
            let needs = code.strip_prefix("sm_").and_then(|rest| rest.split_once(' '));
            let (target, code) = needs.map_or((70, code), |(sm, code)| (sm.parse().unwrap(), code));
            if target > sm {
                eprintln!("skipped, as it needs sm_{target}: {code}");
                continue;
            }
            let bits = 16 << ["h0", "r0", "d0"].iter().position(|&name| name == register).unwrap();
            let body = format!("{code} st.u64 [b], 0; st.b{bits} [b], {register};");
            let kernel = Kernel::load(&ptx(target, "", &body));
            // One thread and a whole warp take different paths through the interpreter.
            for threads in if code.contains("[a") { &[1][..] } else { &[1, 32] } {
                assert_eq!(kernel.run([1, *threads], &[scratch, result]), CUDA_SUCCESS, "{line}");
                let found = format!("{:x}", download(result, 1)[0]);
                wrong.extend((found != expected).then(|| format!("{line}, not {found}")));
            }
        }
        assert!(wrong.is_empty(), "{wrong:#?}");
    });
}
