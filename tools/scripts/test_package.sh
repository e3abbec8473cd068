#!/usr/bin/env bash
# Builds and runs the MLP example from outside the tree, in each of the ways that docs/linking.md gives, the
# tutorial, and the programs that were written against the first release.

# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

usage="usage: $0 [STAGE...]
Stages (all by default):
  installed   find_package against a moved install, and pkg-config against the .deb; needs a finished build
  tutorial    the programs and commands of docs/tutorial.md against an install; likewise
  compatible  tests/compatibility against an install: the first release's programs and files; likewise
  fetched     FetchContent of this repository's last commit: built without CUDA, and configured with it"

stages=("$@")
((${#stages[@]} > 0)) || stages=(installed tutorial compatible fetched)
for stage in "${stages[@]}"; do
    case $stage in
        installed | tutorial | compatible | fetched) ;;
        -h | --help) echo "$usage" && exit 0 ;;
        *) die "unknown argument '$stage'"$'\n'"$usage" ;;
    esac
done

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
version=$(sed -nE 's/^#define WEFT_VERSION_[A-Z]+ //p' runtime/include/weft/version.hpp | paste -sd.)

run_example() {
    CUDA_VISIBLE_DEVICES="" launch 2 120 "$1" | tee "$scratch/output"
    grep -q "^Weft $version, 2 rank" "$scratch/output" || die "$1 did not report version $version on 2 ranks"
}

# consume FOLDER [CMAKE_ARGUMENT...]
consume() {
    cmake -S tests/consumer -B "$scratch/$1" --log-level=WARNING "${@:2}"
    cmake --build "$scratch/$1" --parallel "$(job_count)"
    run_example "$scratch/$1/mlp"
}

stage_installed() {
    install_packages dpkg pkg-config
    say "find_package, after moving the install"
    cmake --install "$build_dir" --prefix "$scratch/first" >/dev/null
    mv "$scratch/first" "$scratch/moved"
    if grep -rF -e "$PWD/" -e "$scratch" --include='*.cmake' --include='*.pc' "$scratch/moved"; then
        die "the installed package names the source, the build or its first prefix"
    fi
    # CMake's two ways to nvcc are closed.
    CUDACXX=/bin/false consume found "-DCMAKE_PREFIX_PATH=$scratch/moved" -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON \
        --no-warn-unused-cli

    say "pkg-config, against the contents of the .deb"
    cpack --config "$build_dir/CPackConfig.cmake" -B "$scratch/packages"
    dpkg-deb --extract "$scratch"/packages/*.deb "$scratch/deb"
    local flags
    PKG_CONFIG_PATH=$(dirname "$(find "$scratch/deb" -name weft.pc)")${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}
    export PKG_CONFIG_PATH
    pkg-config --exact-version "$version" weft || die "weft.pc is missing, or is not of version $version"
    read -ra flags <<<"$(pkg-config --cflags --libs weft)"
    "${CXX:-g++}" -std=c++20 tools/examples/mlp.cpp "${flags[@]}" -o "$scratch/mlp"
    run_example "$scratch/mlp"

    say "The tarball holds what is installed, and its tools start"
    mkdir "$scratch/tar"
    tar -xf "$scratch"/packages/*.tar.gz -C "$scratch/tar" --strip-components=1
    diff -r "$scratch/moved" "$scratch/tar"
    "$scratch/tar/bin/weft-run" --help >/dev/null
    "$scratch/tar/bin/weft-bench" --help >/dev/null
}

stage_tutorial() {
    install_packages python3
    say "The tutorial, with a tiny model in place of the one that it downloads"
    local home=$scratch/reader checkout=$PWD
    cmake --install "$build_dir" --prefix "$home/weft" >/dev/null
    mkdir "$home/tutorial"
    cp -r tests/compatibility/data/llama "$home/tutorial/model"
    (
        cd "$home/tutorial"
        HOME=$home CUDA_VISIBLE_DEVICES="" OPENBLAS_NUM_THREADS=1 with_mpi_settings \
            timeout 600 python3 "$checkout/tests/docs/follow_tutorial.py" "$checkout/docs/tutorial.md"
    )
}

stage_compatible() {
    install_packages libdlpack-dev
    local data=$PWD/tests/compatibility/data programs=$scratch/compatibility ranks
    say "The programs that were written against 0.1.0"
    cmake --install "$build_dir" --prefix "$scratch/current" >/dev/null
    cmake -S tests/compatibility -B "$programs" --log-level=WARNING "-DCMAKE_PREFIX_PATH=$scratch/current"
    cmake --build "$programs" --parallel "$(job_count)"
    (
        cd "$programs"
        ./members
        timeout 120 ./runtime
        [[ ! -e gpu_interop ]] || launch 1 120 ./gpu_interop
        launch 3 120 ./collectives
        for ranks in 1 3; do
            launch "$ranks" 120 ./operators
            launch "$ranks" 120 ./layers "$data"
        done
    )

    say "Training goes on from the files that 0.1.0 saved on 2 ranks"
    for ranks in 1 3; do
        launch "$ranks" 120 "$programs/training" resume "$data"
    done
    launch 3 120 "$build_dir/bin/weft-llama" train "$data/llama" "$data/llama-ids.txt" --device cpu --dtype f32 \
        --batch 3 --sequence 5 --learning-rate 0.01 --steps 6 --resume "$data/llama-step-3.safetensors" |
        tee "$scratch/output"
    # Each line is "step N loss X gradient-norm Y".
    paste "$data/llama-steps-4-to-6.txt" "$scratch/output" |
        awk 'function near(a, b) { return b ~ /^[0-9.]+$/ && (a - b) ^ 2 < 1e-8 }
             NF != 12 || $2 != $8 || !near($4, $10) || !near($6, $12) { exit 1 }' ||
        die "weft-llama did not go on as 0.1.0 did in $data/llama-steps-4-to-6.txt"
}

# What the build in a folder would compile its kernels for, apart from those for sm_90a alone.
machine_codes() { grep -ow 'sm_[0-9]*' "$1/compile_commands.json" | sort -uV | paste -sd ' '; }

stage_fetched() {
    install_packages clang-19
    say "FetchContent"
    local source=("-DWEFT_GIT_URL=file://$PWD" "-DWEFT_GIT_TAG=$(git rev-parse HEAD)")
    consume fetched "${source[@]}" -DWEFT_CUDA=0 -DCMAKE_CXX_COMPILER=clang++-19
    ! grep -q '^CMAKE_CUDA_COMPILER:' "$scratch/fetched/CMakeCache.txt" || die "WEFT_CUDA=0 did not mean OFF"

    cache_matches '^CMAKE_CUDA_COMPILER:' || return 0
    say "FetchContent, in a project whose architecture is too old for Weft's kernels"
    cmake -S tests/consumer -B "$scratch/old" --log-level=WARNING "${source[@]}" -DWEFT_CUDA=ON \
        -DCMAKE_CUDA_ARCHITECTURES=75 -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
    local expected="sm_80 sm_90" nvcc
    nvcc=$(sed -n 's/^CMAKE_CUDA_COMPILER:[A-Z]*=//p' "$build_dir/CMakeCache.txt")
    [[ $("$nvcc" --list-gpu-code) != *sm_120* ]] || expected+=" sm_100 sm_120"
    [[ $(machine_codes "$scratch/old") == "$expected" ]] || die "Weft did not take its own architectures"

    say "A plain build has machine code for $expected"
    env -u CUDAARCHS cmake -S . -B "$scratch/plain" --log-level=WARNING -DWEFT_CUDA=ON -DWEFT_BUILD_TOOLS=OFF \
        -DWEFT_BUILD_TESTS=OFF -G "Unix Makefiles"
    [[ $(machine_codes "$scratch/plain") == "$expected" ]] || die "a plain build has other architectures"
    make -s -C "$scratch/plain/runtime" kernels_0.o
}

for stage in "${stages[@]}"; do
    "stage_$stage"
done
say "Every consumer ran"
