//! Faults staged between real processes, on host ranks and simulated GPUs, over SHM, P2P and NET.

mod guest;
mod job;
mod peers;
mod seeing;
pub(crate) mod soak;
mod strangers;

use crate::harness::test;
use job::Fabric::{self, *};
use libtest_mimic::Trial;

/// Each function as a test on each of some fabrics.
macro_rules! on {
    ($fabrics:expr, $($module:ident::$function:ident),* $(,)?) => {
        $fabrics.into_iter().flat_map(|fabric: Fabric| [$(test(
            &format!("faults::{}::{}", stringify!($function), fabric.name()),
            move || $module::$function(fabric),
        )),*])
    };
}

pub(crate) fn tests() -> Vec<Trial> {
    let everywhere = on!(
        Fabric::ALL,
        peers::ranks_that_disagree_are_all_told_both_calls,
        peers::survivors_name_the_dead_and_carry_on,
        peers::a_rank_that_has_done_its_part_may_exit,
        peers::a_time_out_blames_the_late_or_frozen_rank,
        peers::abort_needs_no_peer_and_leaves_nothing,
        guest::forks_and_signals_disturb_nothing,
        guest::running_out_of_descriptors_names_the_limit,
        seeing::status_shows_who_lags_and_the_traffic,
    );
    let on_each_kind = on!(
        [HostShm, GpuP2p],
        peers::a_slow_rank_gets_ever_fewer_warnings_and_no_error,
        peers::senders_that_disagree_and_leave_at_once_are_found_out,
        peers::revoke_and_abort_end_a_split_or_an_init,
        guest::exit_on_error_ends_even_an_idle_rank,
        seeing::a_dump_has_the_last_256_calls,
        seeing::the_log_has_nccls_format_and_each_call,
        seeing::processes_share_one_trace,
    );
    let on_gpus = on!(
        [GpuShm, GpuP2p],
        peers::a_kernel_reports_every_kind_of_wait,
        guest::running_out_of_gpu_memory_names_the_limit
    );
    let on_hosts = on!([HostShm, HostNet], guest::running_out_of_memory_names_the_limit);
    let on_networks = on!([HostNet, GpuNet], strangers::a_job_goes_on_among_strangers);
    let once = on!(
        [HostShm],
        seeing::status_shows_an_init_and_a_frozen_rank,
        seeing::status_finds_a_job_by_itself_and_reaches_other_hosts,
        seeing::status_is_for_the_same_user_only,
        seeing::bad_settings_for_looking_inside_are_refused,
    );
    let soak = test("faults::a_short_soak", || soak::run(&Fabric::ALL, 12, 1).map(drop));
    everywhere
        .chain(on_each_kind)
        .chain(on_gpus)
        .chain(on_hosts)
        .chain(on_networks)
        .chain(once)
        .chain([soak])
        .collect()
}
