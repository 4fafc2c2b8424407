//! Message passing in the weak-memory mode, with each half of the synchronisation left out in turn.

use crate::harness::*;

const ROUNDS: u64 = 100;

/// One device writes a word and raises a flag; another waits for the flag and reads the word.
/// Gives the number of rounds in which it read a stale word.
fn stale_reads(reader: i32, publish: &str, observe: &str) -> usize {
    let (home, words) = (use_device(0), upload(&[0; 64]));
    // The writer waits for an answer, since the end of a kernel would be a release.
    let writer = format!(
        "st.u64 [a], b; {publish} [a+256], b;
        wait: ld.relaxed.sys.u64 d0, [a+384]; setp.ne.u64 p0, d0, b; @p0 bra wait;"
    );
    let (writer, write_on) = (kernel(&writer), stream());
    if use_device(reader) != home {
        cu!(cuCtxEnablePeerAccess(home, 0));
    }
    let (seen, read_on, there) = (upload(&[0; ROUNDS as usize]), stream(), use_device(reader));
    let (load, fence) = observe.split_once(';').unwrap_or((observe, ""));
    let reader = kernel(&format!(
        "wait: {load} d0, [a+256]; setp.ne.u64 p0, d0, b; @p0 bra wait; {fence}
        ld.u64 d1, [a]; st.u64 [c], d1; st.relaxed.sys.u64 [a+384], b;"
    ));
    for round in 1..=ROUNDS {
        reader.launch([1, 1], read_on, &[words, round, seen + 8 * (round - 1)]);
        cu!(cuCtxSetCurrent(home));
        writer.launch([1, 1], write_on, &[words, round]);
        cu!(cuStreamSynchronize(write_on));
        cu!(cuCtxSetCurrent(there));
        cu!(cuStreamSynchronize(read_on));
    }
    download(seen, ROUNDS as usize)
        .into_iter()
        .zip(1..)
        .filter(|(word, round)| word != round)
        .count()
}

fn check(reader: i32, publish: &str, observe: &str, is_sound: bool) {
    for seed in 0..3 {
        case().with("FERRULE_SIM_WEAK", seed).run(|| {
            let stale = stale_reads(reader, publish, observe);
            assert_eq!(stale == 0, is_sound, "{publish} / {observe}: {stale} stale reads");
        });
    }
}

#[test]
fn a_release_paired_with_an_acquire_is_never_stale() {
    check(1, "st.release.sys.u64", "ld.acquire.sys.u64", true);
    check(1, "fence.acq_rel.sys; st.volatile.u64", "ld.volatile.u64; fence.acq_rel.sys;", true);
    check(0, "st.release.gpu.u64", "ld.acquire.gpu.u64", true);
}

#[test]
fn a_missing_release_is_exposed() {
    check(1, "st.relaxed.sys.u64", "ld.acquire.sys.u64", false);
    check(0, "st.relaxed.gpu.u64", "ld.acquire.gpu.u64", false);
}

#[test]
fn a_missing_acquire_is_exposed() {
    check(1, "st.release.sys.u64", "ld.relaxed.sys.u64", false);
    check(0, "st.release.sys.u64", "ld.relaxed.sys.u64", false);
}

#[test]
fn too_narrow_a_scope_is_exposed() {
    check(1, "st.release.gpu.u64", "ld.acquire.sys.u64", false);
    check(1, "st.release.sys.u64", "ld.acquire.gpu.u64", false);
}

#[test]
fn the_same_faults_pass_unnoticed_without_the_mode() {
    case().run(|| assert_eq!(stale_reads(1, "st.relaxed.sys.u64", "ld.relaxed.sys.u64"), 0));
}
