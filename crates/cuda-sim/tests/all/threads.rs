//! Threads together: divergence, calls, exchanges and barriers.

use crate::harness::*;

/// Checks that each thread of a block leaves `expected(thread)` in `r0`.
fn check(threads: u32, declarations: &str, body: &str, expected: impl Fn(u64) -> u64) {
    case().run(|| {
        let results = upload(&vec![0; threads as usize]);
        let body = format!("{body} mad.wide.u32 d7, t, 8, a; st.u32 [d7], r0;");
        let kernel = Kernel::load(&ptx(70, declarations, &body));
        assert_eq!(kernel.run([1, threads], &[results]), CUDA_SUCCESS);
        let expected: Vec<_> = (0..threads.into()).map(expected).collect();
        assert_eq!(download(results, expected.len()), expected);
    });
}

#[test]
fn threads_leave_a_loop_at_different_times() {
    // `r3` is live round the loop, across the short life of `r2`.
    let body = "mov.u32 r0, 0; mov.u32 r1, 0; mov.u32 r3, 3;
        again: add.u32 r0, r0, r3; add.u32 r2, r1, 1; mov.u32 r1, r2;
        setp.le.u32 p0, r1, t; @p0 bra again;";
    check(70, "", body, |t| 3 * (t + 1));
}

#[test]
fn a_thread_may_spin_on_another_of_its_own_warp() {
    let body = ".shared .u32 turn; st.shared.u32 [turn], 31; bar.sync 0;
        wait: ld.volatile.shared.u32 r0, [turn]; setp.ne.u32 p0, r0, t; @p0 bra wait;
        sub.u32 r1, t, 1; st.volatile.shared.u32 [turn], r1;";
    check(32, "", body, |t| t);
}

#[test]
fn functions_are_called_directly_and_through_pointers() {
    let functions = "
        .func (.param .b32 y) twice(.param .b32 x) {
            .reg .b32 v; ld.param.b32 v, [x]; add.u32 v, v, v; st.param.b32 [y], v; ret;
        }
        .func (.param .b32 y) twice_and_one(.param .b32 x) {
            .reg .b32 v; ld.param.b32 v, [x];
            { .param .b32 i; .param .b32 o; st.param.b32 [i], v;
              call (o), twice, (i); ld.param.b32 v, [o]; }
            add.u32 v, v, 1; st.param.b32 [y], v; ret;
        }
        .global .u64 table[2] = {twice, twice_and_one};";
    let body =
        "and.b32 r1, t, 1; mov.u64 d0, table; mad.wide.u32 d0, r1, 8, d0; ld.global.u64 d1, [d0];
        { .param .b32 i; .param .b32 o; st.param.b32 [i], t;
          shape: .callprototype (.param .b32 _) _ (.param .b32 _);
          call (o), d1, (i), shape; ld.param.b32 r0, [o]; }";
    check(40, functions, body, |t| 2 * t + t % 2);
}

#[test]
fn a_table_of_branches_splits_a_warp() {
    let body = "rem.u32 r1, t, 3; arms: .branchtargets zero, one, two; brx.idx r1, arms;
        two: mov.u32 r0, 30; bra end; one: mov.u32 r0, 20; bra end; zero: mov.u32 r0, 10; end:";
    check(32, "", body, |t| 10 * (t % 3 + 1));
}

#[test]
fn shuffles_respect_their_segments() {
    check(32, "", "shfl.sync.bfly.b32 r0, t, 5, 31, -1;", |t| t ^ 5);
    check(
        32,
        "",
        "shfl.sync.down.b32 r0, t, 3, 0x181f, -1;",
        |t| if t % 8 < 5 { t + 3 } else { t },
    );
    check(32, "", "shfl.sync.up.b32 r1|p0, t, 2, 0, -1; selp.b32 r0, r1, 99, p0;", |t| {
        t.checked_sub(2).unwrap_or(99)
    });
    check(32, "", "shfl.sync.idx.b32 r0, t, 1, 0x101f, -1;", |t| t / 16 * 16 + 1);
}

#[test]
fn a_vote_waits_for_threads_that_are_behind() {
    let body = "setp.lt.u32 p0, t, 4; @p0 bra detour;
        back: vote.sync.ballot.b32 r0, p0, -1; bra end; detour: nanosleep.u32 100; bra back; end:";
    check(32, "", body, |_| 0xf);
    let any = "setp.eq.u32 p0, t, 40; bar.warp.sync -1; vote.sync.any.pred p1, p0, -1;";
    check(64, "", &format!("{any} selp.u32 r0, 1, 0, p1;"), |t| t / 32);
    check(32, "", "shr.u32 r1, t, 3; match.any.sync.b32 r0, r1, -1;", |t| 0xff << (t / 8 * 8));
}

#[test]
fn barriers_order_warps_and_count_votes() {
    let reverse =
        ".shared .u32 s[96]; mov.u32 r1, s; mad.lo.u32 r2, t, 4, r1; st.shared.u32 [r2], t;
        bar.sync 0; mad.lo.s32 r2, t, -4, r1; ld.shared.u32 r0, [r2+380];";
    check(96, "", reverse, |t| 95 - t);
    check(96, "", "setp.lt.u32 p0, t, 50; bar.red.popc.u32 r0, 0, p0;", |_| 50);
    for (below, all) in [(95, 0), (96, 1)] {
        let vote = "bar.red.and.pred p1, 0, p0; selp.u32 r0, 1, 0, p1;";
        check(96, "", &format!("setp.lt.u32 p0, t, {below}; {vote}"), |_| all);
    }
    let in_pairs = "shr.u32 r1, t, 6; add.u32 r1, r1, 1; setp.eq.u32 p0, t, 70;
        bar.red.or.pred p1, r1, 64, p0; selp.b32 r0, 1, 0, p1;";
    check(128, "", in_pairs, |t| t / 64);
    let hand_over = ".shared .u32 s; mov.u32 r0, 0; setp.lt.u32 p0, t, 32; @p0 bra take;
        st.shared.u32 [s], 7; bar.arrive 1, 64; bra end; take: bar.sync 1, 64; ld.shared.u32 r0, [s]; end:";
    check(64, "", hand_over, |t| if t < 32 { 7 } else { 0 });
}

#[test]
fn a_barrier_does_not_wait_for_threads_that_have_exited() {
    check(96, "", "setp.ge.u32 p0, t, 40; @p0 exit; barrier.sync 0; mov.u32 r0, 1;", |t| {
        (t < 40).into()
    });
}
