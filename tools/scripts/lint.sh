#!/usr/bin/env bash
# Lints the files named, or else all that git knows of. Any finding fails it. clang-tidy reads the build
# folder's compile commands, and sees a header through the sources that include it.

files=()
for file in "$@"; do
    files+=("$(realpath "$file")")
done

# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

if ((${#files[@]} == 0)); then
    mapfile -t files < <(git ls-files --cached --others --exclude-standard)
    ((${#files[@]} > 0)) || die "git lists no files here: name them"
fi

# Sets `selected` to the files that match a pattern, and fails if there are none.
select_files() {
    mapfile -t selected < <(printf '%s\n' "${files[@]}" | grep -E "$1")
    ((${#selected[@]} > 0))
}

failed=()
run_linter() {
    local name=$1
    shift
    say "$name: ${#selected[@]} file(s)"
    "$@" || failed+=("$name")
}

# Runs one clang-tidy per selected file and core. "{}" among the arguments stands for the file.
tidy() {
    printf '%s\n' "${selected[@]}" | xargs -P "$(job_count)" -I{} clang-tidy-19 --quiet "$@" 2>&1 |
        sed -E '/^[0-9]+ warnings? generated/d'
}

tidy_cpp() { tidy -p "$build_dir" --extra-arg=-Wno-error {}; }

# clang cannot read nvcc's commands, so it gets its own: the device pass for Hopper, which parses the host code
# too. clang 19 includes a header that CUDA 13 has dropped, and an empty one stands in for it.
# Told no version that it knows, it would expand <<<>>> to a call that CUDA dropped long ago.
tidy_cuda() {
    local nvcc toolkit module shim=$build_dir/clang-cuda-shim includes=()
    nvcc=$(sed -n 's/^CMAKE_CUDA_COMPILER:[A-Z]*=//p' "$build_dir/CMakeCache.txt")
    [[ -n $nvcc ]] || die "linting CUDA files needs a $build_dir that was configured with nvcc"
    toolkit=$(dirname "$(dirname "$(realpath "$(command -v "$nvcc")")")")
    mkdir -p "$shim" && touch "$shim/texture_fetch_functions.h"
    for module in runtime comm ops; do
        includes+=("-I$PWD/$module/include" "-I$PWD/$module/src")
    done
    tidy {} -- -x cuda -std=c++20 --cuda-device-only --cuda-gpu-arch=sm_90a "--cuda-path=$toolkit" -nocudalib \
        -Wno-unknown-cuda-version -isystem "$toolkit/include/cccl" -idirafter "$shim" "${includes[@]}" \
        -Xclang -target-sdk-version=12.0 "-I$PWD/tools" "-I$PWD/tests"
}

if select_files '\.(cpp|hpp|cu|cuh|h)$'; then
    install_packages clang-format-19 clang-tidy-19
    run_linter clang-format clang-format-19 --dry-run --Werror "${selected[@]}"
fi
if select_files '\.py$'; then
    use_python tools/scripts/lint-requirements.txt ml_dtypes mypy numpy pytest ruff safetensors
    run_linter "ruff check" "$python" -m ruff check "${selected[@]}"
    run_linter "ruff format" "$python" -m ruff format --diff "${selected[@]}"
    run_linter mypy "$python" -m mypy "${selected[@]}"
fi
if select_files '(\.sh|\.ci/run)$'; then
    install_packages shellcheck
    run_linter shellcheck shellcheck --external-sources "${selected[@]}"
fi
if select_files '\.(cpp|cu)$' && [[ ! -f $build_dir/compile_commands.json ]]; then
    install_build_packages
    configure -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
fi
if select_files '\.cpp$'; then
    run_linter clang-tidy tidy_cpp
fi
if select_files '\.cu$'; then
    run_linter "clang-tidy (CUDA)" tidy_cuda
fi

((${#failed[@]} == 0)) || die "findings from: ${failed[*]}"
say "No findings"
