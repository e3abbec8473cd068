#!/usr/bin/env bash
# Runs the GPU tests and benchmarks on any GPU host. Ranks share a GPU where there are too few.

# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

usage="usage: $0 [--no-build] [--ranks \"1 2 3 4 8\"] [--results FOLDER] [STAGE...]
Stages (all by default):
  tests      weft-tests at each world size, under MPS where ranks share a GPU, and its long tests
  turns      the layers over peer memory, and in a graph, without MPS, so that ranks that share a GPU take turns
  programs   the tests that need a process of their own
  machines   the choice of strategy on scripted machines, which needs no GPU
  check      weft-bench check on all GPUs, or on 2 ranks that share one
  sm80       weft-tests and the MLP benchmark as GPUs other than Hopper run them, in a build folder of their own
  tools      the quick end-to-end tests of the tools
  llama      the example against transformers, on a random model of each family; needs transformers
  sanitizer  weft-tests at 1 and 2 ranks under compute-sanitizer's memcheck
  bench      the benchmarks of one rank, and of 4 under MPS
  pytorch    PyTorch eager and torch.compile on the MLP presets, and eager on clustering; needs torch
  model      the example's speed in the shape of Llama 3.2 1B, beside transformers'; needs transformers"

should_build=true
world_sizes=(1 2 3 4 8)
results=$build_dir/results
stages=()
while (($# > 0)); do
    case $1 in
        --no-build) should_build=false ;;
        --ranks) read -ra world_sizes <<<"${2:?$usage}" && shift ;;
        --results) results=${2:?$usage} && shift ;;
        tests | turns | programs | machines | check | sm80 | tools | llama | sanitizer | bench | pytorch | model) stages+=("$1") ;;
        -h | --help) echo "$usage" && exit 0 ;;
        *) die "unknown argument '$1'"$'\n'"$usage" ;;
    esac
    shift
done
((${#stages[@]} > 0)) || stages=(tests turns programs machines check sm80 tools llama sanitizer bench pytorch model)

bin=$build_dir/bin
failures=()

# attempt NAME COMMAND...: a failure is noted, and the other stages still run.
attempt() {
    say "$1"
    "${@:2}" || failures+=("$1")
}

stage_tests() {
    for ranks in "${world_sizes[@]}"; do
        attempt "weft-tests on $ranks rank(s)" run_weft_tests "$ranks" cuda
    done
    for ranks in 5 6 7; do
        attempt "the same bits on $ranks ranks" run_weft_tests "$ranks" cuda "[invariant]"
    done
    attempt "many calls over peer memory" under_mps 4 900 "$bin/weft-tests" --device cuda "[peer-stress]"
    attempt "fused norms on a few SMs" with_mps 16 launch 2 300 "$bin/weft-tests" --device cuda "[norm][fused][peer]"
    attempt "messages past 2^31 bytes" run_weft_tests 2 cuda "Messages past*"
}

stage_turns() {
    for ranks in "${world_sizes[@]}"; do
        ((ranks == 1)) || attempt "peer memory on $ranks ranks" launch "$ranks" 1800 "$bin/weft-tests" --device cuda \
            --cases peer -# "[#layer_options_test],[#layer_order_test],[#layer_parameters_test],[layers][worked],[layers][peer],[#moe_test]"
        # Alone in a process, its first ring makes NCCL's host callbacks lag just as its first graph is reclaimed.
        ((ranks == 1)) || attempt "eager calls after a graph on $ranks ranks" launch "$ranks" 300 \
            "$bin/weft-tests" --device cuda --timeout 30 "a captured step replays on new inputs"
    done
}

stage_programs() {
    attempt ctest ctest --test-dir "$build_dir" --output-on-failure --exclude-regex '^(ranks-|fake-machines)'
}

stage_machines() {
    attempt "scripted machines" ctest --test-dir "$build_dir" --verbose --no-tests=error --tests-regex '^fake-machines'
}

stage_check() {
    local gpus start=(launch)
    gpus=$(gpu_count)
    ((gpus > 1)) || start=(under_mps)
    attempt "weft-bench check" "${start[@]}" $((gpus > 1 ? gpus : 2)) 90 "$bin/weft-bench" check --device cuda \
        --json "$results/check.json"
}

# The driver compiles the PTX of sm_80 for whichever GPU is here. cuBLASLt still runs that GPU's own kernels.
stage_sm80() {
    local build_dir=$build_dir-sm80
    if $should_build; then
        WEFT_CUDA=ON configure -DCMAKE_CUDA_ARCHITECTURES=80-virtual -DWEFT_HOPPER_KERNELS=OFF
        build weft-tests weft-bench
    fi
    # First, so that one process fills the driver's cache of compiled PTX.
    attempt "weft-bench mlp for sm_80" \
        timeout 600 "$build_dir/bin/weft-bench" mlp --device cuda --json "$results/mlp-sm80.json"
    for ranks in "${world_sizes[@]}"; do
        ((ranks > 2)) || attempt "weft-tests for sm_80 on $ranks rank(s)" run_weft_tests "$ranks" cuda
    done
}

stage_tools() {
    use_python tests/tools/requirements.txt ml_dtypes numpy pytest safetensors
    attempt "the tools" timeout 900 "$python" -m pytest tests/tools --build-dir="$build_dir" --device=cuda -m quick
}

stage_llama() {
    local check=(python3 tools/scripts/check_llama_against_transformers.py --build-dir "$build_dir" --device cuda)
    attempt "the Llama example in f32" timeout 1800 "${check[@]}"
    attempt "the Llama example in bf16" timeout 900 "${check[@]}" --dtype bf16 --ranks 1 3
}

# memcheck RANKS JOBS: deals the test files out to jobs that run side by side, since memcheck is slow on the host.
# Failed CUDA calls are no errors here: tests run out of memory on purpose.
memcheck() {
    local ranks=$1 jobs=$2 file job=0 selections=() started=() status=0
    while read -r file; do
        selections[job]+="${selections[job]:+,}[#${file%.cpp}]~[.]"
        job=$(((job + 1) % jobs))
    done < <(find tests -name '*_test.cpp' -printf '%f\n' | sort -u)
    for job in "${!selections[@]}"; do
        launch "$ranks" 1800 compute-sanitizer --tool memcheck --error-exitcode 1 --report-api-errors no \
            --kernel-name-exclude kns=nccl "$bin/weft-tests" --device cuda --keep-going -# "${selections[job]}" \
            >"$results/memcheck-$ranks-$job.log" 2>&1 &
        started+=($!)
    done
    for job in "${!started[@]}"; do
        wait "${started[job]}" || status=1
        cat "$results/memcheck-$ranks-$job.log"
    done
    return "$status"
}

stage_sanitizer() {
    attempt "memcheck on 1 rank" memcheck 1 8
    attempt "memcheck on 2 ranks" with_mps 8 memcheck 2 4
}

stage_bench() {
    for suite in mlp moe domino gemm tiled ag-gemm gemm-rs norm loss clustering; do
        attempt "weft-bench $suite" timeout 600 "$bin/weft-bench" "$suite" --device cuda --json "$results/$suite.json"
    done
    attempt "weft-bench mlp --preset sweep" timeout 600 "$bin/weft-bench" mlp --preset sweep --seconds 0.2 \
        --variants weft,floor,cublas,untuned --device cuda --json "$results/mlp-sweep.json"
    for format in fp8-tensor fp8-channel fp8-block int4 mxfp4; do
        for suite in mlp moe; do
            attempt "weft-bench $suite --weights $format" timeout 600 "$bin/weft-bench" "$suite" --weights "$format" \
                --seconds 0.2 --device cuda --json "$results/$suite-$format.json"
        done
    done
    for format in fp8-channel fp8-block int4 mxfp4; do
        attempt "weft-bench mlp --weights $format, by tokens" timeout 600 "$bin/weft-bench" mlp --weights "$format" \
            --width 8192 --hidden 3584 --activation swiglu --tokens 1,16,64,128,256,512,4096 --variants weft,floor \
            --device cuda --json "$results/mlp-$format-tokens.json"
    done
    for size in 4096:14336 8192:28672; do
        local invariant=(timeout 600 "$bin/weft-bench" mlp --invariant --forward-only --activation swiglu --device cuda
            --variants "weft,invariant" --tokens "8,32,128,256,512,1024,4096,16384" --width "${size%:*}" --seconds 0.3)
        attempt "weft-bench mlp --invariant, $size" "${invariant[@]}" --hidden "${size#*:}" \
            --json "$results/mlp-invariant-${size%:*}.json"
        attempt "weft-bench mlp --invariant, $size, as one of 8" "${invariant[@]}" --hidden $((${size#*:} / 8)) \
            --local-link --overlap peer --graph on --json "$results/mlp-invariant-${size%:*}-of-8.json"
    done
    attempt "weft-bench gemm --invariant" timeout 600 "$bin/weft-bench" gemm --invariant --variants weft,invariant \
        --preset llama-8b-tp8-decode,llama-70b-tp8-decode --device cuda --json "$results/gemm-invariant.json"
    attempt "weft-bench moe --invariant" timeout 600 "$bin/weft-bench" moe --invariant --forward-only --seconds 0.2 \
        --variants weft,invariant --device cuda --json "$results/moe-invariant.json"
    for sms in 4 16 32; do
        attempt "weft-bench mlp --busy-sms $sms" timeout 600 "$bin/weft-bench" mlp --preset llama-70b-tp8 \
            --busy-sms "$sms" --variants weft,floor,cublas --device cuda --json "$results/mlp-busy-$sms.json"
    done
    for suite in ag-gemm gemm-rs domino; do
        attempt "weft-bench $suite --host-link" \
            timeout 600 "$bin/weft-bench" "$suite" --host-link --device cuda --json "$results/$suite-host-link.json"
    done
    attempt "weft-bench collectives" \
        timeout 600 "$bin/weft-bench" collectives -b 8 -e 32M -f 16 --device cuda --json "$results/collectives.json"
    for suite in small-all-reduce norm; do
        attempt "weft-bench $suite under MPS" \
            under_mps 4 600 "$bin/weft-bench" "$suite" --device cuda --json "$results/$suite-mps.json"
    done
}

stage_pytorch() {
    attempt PyTorch timeout 900 python3 tools/scripts/time_pytorch.py --bench "$bin/weft-bench" \
        --json "$results/pytorch.json"
    for format in fp8-channel int4; do
        attempt "PyTorch on $format weights" timeout 900 python3 tools/scripts/time_pytorch.py --bench "$bin/weft-bench" \
            --preset llama-70b-tp8 --weights "$format" --tokens 1 16 64 128 256 512 4096 --json "$results/pytorch-$format.json"
    done
    attempt "PyTorch clustering" timeout 300 python3 tools/scripts/time_pytorch_clustering.py \
        --bench "$bin/weft-bench" --json "$results/pytorch-clustering.json"
}

stage_model() {
    attempt "a whole model's speed" timeout 900 python3 tools/scripts/time_llama.py --build-dir "$build_dir" \
        --json "$results/llama.json"
}

if $should_build; then
    install_build_packages
    WEFT_CUDA=ON configure -DWEFT_BUILD_TESTS=ON
    build all
fi
mkdir -p "$results"
for stage in "${stages[@]}"; do
    "stage_$stage"
done

((${#failures[@]} == 0)) || die "these failed: $(printf '%s; ' "${failures[@]}")"
say "All passed. Figures are in $results"
