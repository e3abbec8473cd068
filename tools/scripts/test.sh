#!/usr/bin/env bash
# Installs what is missing, builds everything, and runs all tests.

# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

usage="usage: $0 [--device auto|cpu|cuda] [--ranks \"1 2 3 4\"] [--quick] [--no-build] [-DCMAKE_OPTION=VALUE...]
  --ranks  the world sizes for weft-tests
  --quick  only a few of the tools' tests, each of which starts a job"

device=auto
should_build=true
world_sizes=(1 2 3 4)
selection=()
cmake_arguments=()
while (($# > 0)); do
    case $1 in
        --device) device=${2:?$usage} && shift ;;
        --ranks) read -ra world_sizes <<<"${2:?$usage}" && shift ;;
        --quick) selection=(-m quick) ;;
        --no-build) should_build=false ;;
        -D*) cmake_arguments+=("$1") ;;
        -h | --help) echo "$usage" && exit 0 ;;
        *) die "unknown argument '$1'"$'\n'"$usage" ;;
    esac
    shift
done

use_python tests/tools/requirements.txt matplotlib ml_dtypes numpy pytest safetensors
if $should_build; then
    install_build_packages
    configure "${cmake_arguments[@]}"
    build all
fi

for ranks in "${world_sizes[@]}"; do
    say "weft-tests on $ranks rank(s)"
    run_weft_tests "$ranks" "$device"
done

say "Tests that need a process of their own"
ctest --test-dir "$build_dir" --output-on-failure --exclude-regex '^ranks-'

say "The tools, end to end"
"$python" -m pytest tests/tools --build-dir="$build_dir" --device="$device" "${selection[@]}"

say "All tests passed"
repeat_advice
