#pragma once

// A MainLoop takes a Work's operands from global memory to sums in registers.

#include <array>

#include "gemm/sm90/device/stages.cuh"
#include "gemm/sm90/device/tiles.cuh"
#include "gemm/sm90/device/wgmma.cuh"

namespace weft::detail::sm90 {

/// The boxes of an operand at one place along m or n, step after step of k.
class BoxWalk {
public:
    __device__ __forceinline__ BoxWalk(const CUtensorMap& operand, bool k_major, int outer, int k)
        : box_{&operand, k_major ? k : outer, k_major ? outer : k},
          dense_step_(k_major ? box_size : 0),
          strided_step_(k_major ? 0 : box_size) {}

    __device__ __forceinline__ Box next() {
        const Box box = box_;
        box_.dense += dense_step_;
        box_.strided += strided_step_;
        return box;
    }

private:
    Box box_;
    int dense_step_;
    int strided_step_;
};

/// For operands that both have the 16-bit type T.
template <class T>
struct HalfLoop {
    using Element = T;
    static constexpr bool loads_with_warp = false;

    /// One thread starts all copies, so a step must take few instructions. Each block of a pair loads half of
    /// the operand that they share, for both. The first `prefetched` steps of b go to L2 before
    /// wait_for_operands(): the previous kernel may still be writing them, but L2 stays coherent.
    template <class Tile, class Source, class Wait, class AfterStep>
    static __device__ __forceinline__ void load(const Source& source, const Work& work, StageCursor& stages,
                                                int prefetched, const Wait& wait_for_operands,
                                                const AfterStep& after_step) {
        const Pairing pairing = stages.pairing();
        const Axis::Place rows = source.axes.m.locate(work.row_unit);
        const Axis::Place left = source.locate_box(work.first_panel, pairing.shares_b ? pairing.place : 0);
        const Axis::Place right = Tile::is_swapped ? source.locate_box(work.first_panel, 1)
                                                   : source.locate_box(work.first_panel + 1, pairing.place);
        const int own_row = !pairing.shares_b ? pairing.place * source.axes.m.unit_size / blocks_per_pair : 0;
        const int b_box_bytes = Tile::bytes_of_b_box(source.axes);
        const std::uint32_t bytes =
            own_bytes + (Tile::is_swapped ? source.axes.m.unit_size * box_row_bytes
                                          : work.panels * boxes_per_panel * b_box_bytes);
        const std::uint64_t policy = cache_policy(source.streams_b);
#pragma unroll 1
        for (int part = 0; part < source.axes.k.parts; ++part) {
            const int k = work.first_step * box_size;
            const int steps = min(work.steps, ceil_div(source.axes.k.ends[part] - k, box_size));
            BoxWalk upper_a(source.a[rows.tile][part], Tile::is_swapped || source.a_k_major,
                            rows.offset + own_row, k);
            BoxWalk lower_a(source.a[rows.tile][part], source.a_k_major, rows.offset + box_size, k);
            BoxWalk left_b(source.b[part][left.tile], source.b_k_major, left.offset, k);
            BoxWalk right_b(source.b[part][right.tile], source.b_k_major, right.offset, k);
            if (part == 0) {
                prefetch(left_b, right_b, min(prefetched, steps));
                wait_for_operands();
            }
            const auto load_a = [&](std::uint32_t room, BarrierAt done) {
                if constexpr (!Tile::is_swapped) {
                    load_box(room, upper_a.next(), done);
                    load_box(room + box_bytes, lower_a.next(), done);
                } else if (pairing.blocks == 1 || pairing.shares_b) {
                    load_box(room, upper_a.next(), done);
                } else {
                    load_box_for_pair(room + own_row * box_row_bytes, upper_a.next(), done, pairing.first);
                }
            };
            const auto load_b = [&](std::uint32_t room, BarrierAt done) {
                if (Tile::is_swapped && pairing.shares_b) {
                    load_box_for_pair(room + pairing.place * box_bytes, left_b.next(), done, pairing.first,
                                      policy);
                } else if (Tile::is_swapped) {
                    load_box(room, left_b.next(), done, policy);
                    load_box(room + box_bytes, right_b.next(), done, policy);
                } else {
                    room += pairing.place * b_box_bytes;
                    load_box_for_pair(room, left_b.next(), done, pairing.first);
                    if (work.panels == panels_per_tile) {
                        load_box_for_pair(room + boxes_per_panel * b_box_bytes, right_b.next(), done,
                                          pairing.first);
                    }
                }
            };
#pragma unroll 1
            for (int step = 0; step < steps; ++step) {
                if constexpr (Tile::is_swapped) {
                    stages.fill(bytes, load_b, load_a);
                } else {
                    stages.fill(bytes, load_a, load_b);
                }
                after_step();
            }
        }
    }

    /// Math warpgroup `index` multiplies its box of the own operand, with k in order, and calls
    /// epilogue.take(). Each width has sums of its own: ptxas serialises products whose registers meet those
    /// of another.
    template <class Tile, class Params, class Epilogue>
    static __device__ __forceinline__ void multiply(const Params& params, const Work& work, int index,
                                                    StageCursor& stages, Epilogue& epilogue) {
        Tile::visit_width(params, work, [&](auto width) __attribute__((always_inline)) {
            std::array<float, decltype(width)::value / 2> sums;
            const auto start_step = [&](bool add) {
                stages.wait_until_full();
                Tile::visit_layouts(
                    params, [&](auto own_k_major, auto common_k_major) __attribute__((always_inline)) {
                        begin_products();
#pragma unroll
                        for (int k = 0; k < box_size; k += k_per_instruction) {
                            start_product<T, decltype(width)::value, decltype(own_k_major)::value,
                                          decltype(common_k_major)::value>(
                                sums.data(), stages.own_address() + index * box_bytes,
                                stages.common_address(), k, add || k > 0);
                        }
                        commit_products();
                    });
            };
            start_step(false);
            epilogue.prepare(work);
#pragma unroll 1
            for (int left = work.steps - 1; left > 0; --left) {
                const int previous = stages.advance();
                start_step(true);
                wait_for_products<1>();
                stages.release(previous);
                epilogue.meanwhile();
            }
            wait_for_products<0>();
            stages.release(stages.advance());
            pin_sums<decltype(width)::value / 2>(sums.data());
            auto&& boxes = Tile::in_whole_boxes(sums);
            epilogue.take(boxes, stages);
        });
    }

private:
    static __device__ __forceinline__ void prefetch(BoxWalk left, BoxWalk right, int steps) {
#pragma unroll 1
        for (int step = 0; step < steps; ++step) {
            prefetch_box(left.next());
            prefetch_box(right.next());
        }
    }
};

}  // namespace weft::detail::sm90
