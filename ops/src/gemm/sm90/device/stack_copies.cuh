#pragma once

// Copies into the stages from stacks of matrices, and from rows that are gathered.

#include "gemm/sm90/device/ptx.cuh"

namespace weft::detail::sm90 {

/// A Box of one matrix of a stack.
struct StackedBox {
    const CUtensorMap* stack;
    std::int32_t dense;
    std::int32_t strided;
    std::int32_t matrix;
};

#define WEFT_LOAD_STACKED_BOX(FORM, ...)                                                                   \
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" FORM ::"r"( \
                     destination),                                                                         \
                 "l"(box.stack), "r"(box.dense), "r"(box.strided), "r"(box.matrix),                        \
                 "r"(done.address)__VA_OPT__(, ) __VA_ARGS__                                               \
                 : "memory")

__device__ __forceinline__ void load_box(std::uint32_t destination, StackedBox box, BarrierAt done) {
    WEFT_LOAD_STACKED_BOX(" [%0], [%1, {%2, %3, %4}], [%5];");
}

__device__ __forceinline__ void load_box(std::uint32_t destination, StackedBox box, BarrierAt done,
                                         std::uint64_t policy) {
    WEFT_LOAD_STACKED_BOX(".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;", "l"(policy));
}

/// To the same place and barrier in both blocks of a cluster of two.
__device__ __forceinline__ void load_box_for_pair(std::uint32_t destination, StackedBox box, BarrierAt done) {
    WEFT_LOAD_STACKED_BOX(".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;",
                          "h"(std::uint16_t{0b11}));
}

#undef WEFT_LOAD_STACKED_BOX

__device__ __forceinline__ void prefetch_box(StackedBox box) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(box.stack),
                 "r"(box.dense), "r"(box.strided), "r"(box.matrix));
}

/// Starts copying `bytes` bytes, at most 16, and fills the packet up with zeros.
__device__ __forceinline__ void start_padded_copy(std::uint32_t destination, const void* source, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(bytes)
                 : "memory");
}

__device__ __forceinline__ void start_packet_copy(std::uint32_t destination, const void* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}

/// Keeps the barrier's phase from ending before this thread's packet copies have. It counts as no arrival, so
/// it must come before the last.
__device__ __forceinline__ void attach_copies(BarrierAt done) {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(done.address) : "memory");
}

/// Where packet `packet` of a row is in a box that TMA would have swizzled over 128 bytes.
__device__ __forceinline__ std::uint32_t swizzled_place(std::uint32_t row, std::uint32_t packet) {
    return row * 128 + (packet ^ (row % 8)) * 16;
}

}  // namespace weft::detail::sm90
