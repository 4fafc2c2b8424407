#!/usr/bin/env bash
# Checks and times Ferrule on this machine's GPU, which 2, 4 and 8 ranks share.
# Usage: run.sh [OUT_DIR [NVIDIA_LIBNCCL]]. Each step's output goes to OUT_DIR; a table is printed last.
set -u

here=$(cd -- "$(dirname -- "$0")" && pwd)
out=${1:-gpu-results} peer=${2:-}
mkdir -p -- "$out" || exit 2
out=$(cd -- "$out" && pwd)

# Seconds for all steps together. A step that would start later is not run, and counts as failed.
budget=450
check=$here/bin/ferrule-gpu-check
export NCCL_SOCKET_IFNAME=lo FERRULE_DEVICE=cuda
# Ranks that share a GPU from different threads each need a hardware queue of their own.
export CUDA_DEVICE_MAX_CONNECTIONS=32
# The kernels are compiled once, even where the home folder cannot be written to.
export CUDA_CACHE_PATH=${CUDA_CACHE_PATH:-${TMPDIR:-/tmp}/ferrule-cuda-cache-$UID}

if [[ -n ${FERRULE_SIM_GPUS:-} ]]; then
    simulated=1 machine="a SIMULATED GPU: the times mean nothing"
    small=16384 medium=16384 large=16384
    export NCCL_MAX_NCHANNELS=2
else
    simulated='' machine=$(nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>&1 | head -n 1)
    small=65536 medium=$((4 << 20)) large=$((256 << 20))
fi

rows=() failures=0

row() { rows+=("$(printf '%-24s %-10s %s' "$1" "$2" "$3")"); }

# step NAME SECONDS COMMAND...
step() {
    local name=$1 limit=$2 start=$SECONDS verdict
    shift 2
    # The simulator runs on whatever cores are left over.
    [[ $simulated ]] && limit=$((4 * limit))
    ((limit > budget - start)) && limit=$((budget - start))
    if ((limit < 1)); then
        verdict="NO TIME"
    else
        echo "== $name" >&2
        timeout --kill-after=5 "$limit" "$@" >"$out/$name.log" 2>&1 </dev/null
        case $? in
            0) verdict=ok ;;
            124 | 137) verdict="TIMED OUT" ;;
            *) verdict=FAILED ;;
        esac
        [[ $verdict == ok ]] || tail -n 8 "$out/$name.log" >&2
    fi
    [[ $verdict == ok ]] || failures=$((failures + 1))
    row "$name" "$verdict" "$((SECONDS - start)) s"
}

step driver-vectors 40 env FERRULE_SIM_HARDWARE=1 "$here/bin/driver-vectors" --test-threads=8 opcodes:: threads:: driver:: capture::

# One thread's ranks share a launch, so these need nothing of how the GPU schedules kernels.
step one-thread-2 60 "$check" --ranks 2 --bytes $medium all-reduce express types methods transfers uneven-groups streams graphs memory
step one-thread-4 30 "$check" --ranks 4 --bytes $medium all-reduce transfers graphs
[[ $simulated ]] || step methods-4 40 "$check" --ranks 4 --bytes $medium methods types
step one-thread-8 40 "$check" --ranks 8 --bytes $medium all-reduce express transfers
step faults 30 "$check" --ranks 2 --bytes $small abort mismatch absence
speed=("$here/bin/ferrule-gpu-speed" "$here/lib/libnccl.so.2")
[[ $simulated ]] && speed+=(--turns 1 --calls 2)
for ranks in 2 4 8; do
    step "speed-$ranks" 30 "${speed[@]}" --ranks $ranks --bytes $large
    step "speed-$ranks-unmixed" 10 env NCCL_GRAPH_MIXING_SUPPORT=0 "${speed[@]}" --ranks $ranks --bytes 1024
done
if [[ -n $peer ]]; then
    # NVIDIA's takes two ranks on a GPU from 2.30 on, if it is told to.
    beside=(env NCCL_MULTI_RANK_GPU_ENABLE=1 NCCL_NVLS_ENABLE=0)
    step speed-nvidia 40 "${beside[@]}" "${speed[@]}" "$peer" --bytes $large
    step speed-nvidia-unmixed 20 "${beside[@]}" NCCL_GRAPH_MIXING_SUPPORT=0 "${speed[@]}" "$peer" --bytes $medium
else
    row speed-nvidia skipped "name NVIDIA's libnccl.so.2 after OUT_DIR"
fi

step threads-2 20 "$check" --ranks 2 --mode threads --bytes $medium all-reduce transfers unlike-groups graphs abort
step threads-4 20 "$check" --ranks 4 --mode threads --bytes $medium all-reduce transfers
step host-memory 20 env NCCL_P2P_DISABLE=1 "$check" --ranks 2 --bytes $medium all-reduce transfers

# Processes take turns on a GPU, so every hop costs a time slice.
for ranks in 2 4 8; do
    step "processes-$ranks" 40 "$check" --ranks $ranks --mode processes --bytes $small all-reduce
done
step registered 40 "$check" --mode processes --mappable --readers 1 --bytes $small registered
step legacy-ipc 20 env NCCL_CUMEM_ENABLE=0 "$check" --mode processes --bytes $small all-reduce
step network 30 "$check" --mode processes --hosts 2 --bytes $small all-reduce transfers graphs
step bench 30 "$here/bin/ferrule" bench --ranks 2 -b 8 -e $medium -f 8 -n 2 -w 1

if [[ ! $simulated ]] && command -v compute-sanitizer >/dev/null; then
    step compute-sanitizer 60 compute-sanitizer --error-exitcode 1 --report-api-errors no \
        "$check" --bytes $small all-reduce transfers
else
    row compute-sanitizer skipped "needs a real GPU and the CUDA toolkit"
fi

if [[ ! $simulated ]] && python3 -c 'import torch; exit(not torch.cuda.is_available())' 2>/dev/null; then
    step pytorch 60 env LD_PRELOAD="$here/lib/libnccl.so.2" python3 "$here/ddp.py" ferrule
    step pytorch-nvidia 60 python3 "$here/ddp.py" nvidia
else
    row pytorch skipped "needs a real GPU and PyTorch with CUDA"
fi

{
    echo
    echo "Ferrule on $machine"
    printf '%s\n' "${rows[@]}"
    (cd -- "$out" && grep -s '^speed:' speed-*.log pytorch*.log | sed 's/.log:speed:/\t/' | expand -t 22)
    echo "$failures failed, in $SECONDS s; the logs are in $out"
} | tee "$out/summary.txt"
((failures == 0))
