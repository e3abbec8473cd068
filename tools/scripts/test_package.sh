#!/usr/bin/env bash
# Builds and runs the MLP example from outside the tree, in each of the ways that docs/linking.md gives.

# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

usage="usage: $0 [STAGE...]
Stages (all by default):
  installed  find_package against a moved install, and pkg-config against the .deb; needs a finished build
  fetched    FetchContent of this repository's last commit: built without CUDA, and configured with it"

stages=("$@")
((${#stages[@]} > 0)) || stages=(installed fetched)
for stage in "${stages[@]}"; do
    case $stage in
        installed | fetched) ;;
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
    [[ $(grep -o 'compute_[0-9]*' "$scratch/old/compile_commands.json" | sort -u | paste -s) == compute_80?compute_90 ]] ||
        die "Weft did not take its own architectures"
}

for stage in "${stages[@]}"; do
    "stage_$stage"
done
say "The example ran in every consumer"
