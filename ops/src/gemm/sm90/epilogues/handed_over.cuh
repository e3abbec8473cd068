#pragma once

// The base of the Epilogues that run on warps of their own. The math warps add the bias and a 16-bit addend,
// and hand their accumulators over through shared memory. So a tile's epilogue runs under the next tile's
// products, as it would with ping-pong warpgroups, while the tile keeps the shape that moves the fewest bytes
// of operands.

#include "gemm/sm90/device/stages.cuh"
#include "gemm/sm90/epilogues/bias_staging.cuh"
#include "gemm/sm90/epilogues/folded_column_sums.cuh"
#include "gemm/sm90/epilogues/handover.cuh"

namespace weft::detail::sm90 {

/// The registers of a thread of the loader or the epilogue warps. The math warps get the rest, which suits a
/// wide tile of 16-bit operands.
constexpr int usual_epilogue_registers = 120;

using PanelSweep = Sweep<block_rows, panel_columns, epilogue_warps>;
using BoxSweep = Sweep<block_rows, box_size, epilogue_warps>;

/// An epilogue warp's path through a piece, from one of its boxes on. The epilogue warps are the block's
/// first.
template <class AnySweep>
__device__ __forceinline__ AnySweep sweep_of(const Piece& piece, int box = 0) {
    return {{piece.rows.end, piece.columns.end},
            piece.rows.offset,
            piece.columns.offset + box * box_size,
            threadIdx.x};
}

/// Brings the piece's panel of a row-major matrix into L2, and the rest of its tile, with all epilogue warps.
__device__ __forceinline__ void prefetch_panels(const MatrixRef& matrix, const Piece& piece) {
    constexpr int line_bytes = 128;
    const int element_bytes = matrix.dtype == DType::f32 ? 4 : 2;
    const int column = piece.columns.offset;
    const int bytes = min(piece.panels_left * panel_columns, piece.columns.end - column) * element_bytes;
    for (int row = static_cast<int>(threadIdx.x); row < min(block_rows, piece.rows.end - piece.rows.offset);
         row += epilogue_warps * warp_size) {
        const auto* start = static_cast<const std::byte*>(matrix.data) +
                            ((piece.rows.offset + row) * matrix.row_stride + column) * element_bytes;
#pragma unroll 1
        for (int offset = 0; offset < bytes; offset += line_bytes) {
            prefetch_line(start + offset);
        }
    }
}

/// Calls before_work(work) and then finish_piece(piece, sums) for each of the block's pieces.
template <class Kernel, class BeforeWork, class FinishPiece>
__device__ __forceinline__ void for_each_piece(const PersistentParams& params,
                                               typename Kernel::Shared& shared,
                                               typename Kernel::Scheduler& scheduler,
                                               const BeforeWork& before_work,
                                               const FinishPiece& finish_piece) {
    HandoverReader sums(shared.epilogue.handover);
#pragma unroll 1
    while (const Work work = scheduler.next()) {
        before_work(work);
#pragma unroll 1
        for (int index = 0; index < Kernel::Tile::pieces(params.source.axes, work); ++index) {
            finish_piece(Kernel::Tile::piece(params.source.axes, work, index), sums);
        }
    }
}

/// `Registers` is the budget of the epilogue warps and the loader. Sums are `Rounded` to the operands' type,
/// or handed over in fp32 a box at a time. With `TakesAddend`, they are added to PersistentParams::addend
/// first.
template <int Registers, bool Rounded = true, bool TakesAddend = false>
struct HandedOver {
    static constexpr int registers = Registers;

    struct Shared {
        __device__ __forceinline__ void init(std::uint32_t patience) {
            handover.init(patience);
            bias.init(patience);
        }

        Handover handover;
        StagedBias bias;
        ColumnSumScratch column_sums;
    };

    /// With one thread. Each piece of the addend takes a stage, box after box.
    template <class Kernel>
    static __device__ __forceinline__ void load(const PersistentParams& params, const Work& work,
                                                StageCursor& stages) {
        constexpr int boxes = boxes_per_panel * math_warpgroups;
#pragma unroll 1
        for (int index = 0;
             TakesAddend && params.has_addend && index < Kernel::Tile::pieces(params.source.axes, work);
             ++index) {
            const Piece piece = Kernel::Tile::piece(params.source.axes, work, index);
            const auto load_boxes = [&](std::uint32_t stage, BarrierAt done) {
#pragma unroll
                for (int box = 0; box < boxes; ++box) {
                    load_box(stage + box * box_bytes,
                             {&params.addend, piece.columns.offset + box / math_warpgroups * box_size,
                              piece.rows.offset + box % math_warpgroups * box_size},
                             done);
                }
            };
            stages.fill(boxes * box_bytes, load_boxes, [](std::uint32_t, BarrierAt) {});
        }
    }

    /// The Handover holds only part of a Work. The last part is kept in registers, and handed over from
    /// inside the next main loop as soon as there is room.
    template <class Kernel>
    class Taking {
    public:
        using Tile = typename Kernel::Tile;
        using T = typename Kernel::Element;

        __device__ __forceinline__ Taking(const PersistentParams& params, typename Kernel::Shared& shared,
                                          const typename Kernel::Scheduler& /*scheduler*/)
            : params_(params), bias_(shared.epilogue.bias), handover_(shared.epilogue.handover) {}

        /// While the Work's first products run.
        __device__ __forceinline__ void prepare(const Work& work) {
            if (params_.has_bias) {
                bias_.fetch(params_, work);
            }
        }

        __device__ __forceinline__ void meanwhile() {
            bias_.publish();
            if (has_kept_ && handover_.is_free()) {
                put_kept();
            }
        }

        template <std::size_t Count>
        __device__ __forceinline__ void take(std::array<float, Count>& sums, StageCursor& stages) {
            flush();
            if (params_.has_bias) {
                bias_.add_to_sums<Tile::is_swapped>(sums);
            }
#pragma unroll
            for (int first = 0; first < static_cast<int>(Count); first += sums_per_fragment) {
                keep(&sums[first], min(static_cast<int>(Count) - first, sums_per_fragment), stages);
                has_kept_ = first > 0 && first + sums_per_fragment >= static_cast<int>(Count);
                if (!has_kept_) {
                    handover_.put<Rounded, Tile::is_swapped>(kept_);
                }
            }
        }

        __device__ __forceinline__ void after(const Work& /*work*/) {}

        __device__ __forceinline__ void flush() {
            if (has_kept_) {
                put_kept();
            }
            bias_.publish();
        }

    private:
        static constexpr int sums_per_fragment = Rounded ? panel_columns / 2 : box_size / 2;

        __device__ __forceinline__ void put_kept() {
            handover_.put<Rounded, Tile::is_swapped>(kept_);
            has_kept_ = false;
        }

        /// Adds the addend only now: with both pieces' at once, ptxas spills.
        __device__ __forceinline__ void keep(float* sums, int count, StageCursor& stages) {
            static_assert(!TakesAddend || !Tile::is_swapped);
            if (TakesAddend && params_.has_addend) {
                stages.read_stage([&](std::uint32_t stage) {
                    for_each_group_pair<false>(stage, [&](std::uint32_t group, std::uint32_t address) {
                        const Packet addends = unpack<T>(sm90::load_matrices(address));
#pragma unroll
                        for (int i = 0; i < packet_size; ++i) {
                            sums[4 * group + i] += addends[i];
                        }
                    });
                });
            }
#pragma unroll
            for (int i = 0; i < static_cast<int>(kept_.size()); ++i) {
                if constexpr (Rounded) {
                    kept_[i] = 2 * i < count ? pack_pair<T>(sums[2 * i], sums[2 * i + 1]) : 0;
                } else {
                    // Adds nothing. As a plain copy it would tie the registers of both widths' products
                    // together.
                    kept_[i] = __float_as_uint(sums[i] + (params_.has_addend ? 0.0F : -0.0F));
                }
            }
        }

        const PersistentParams& params_;
        BiasAdder bias_;
        HandoverWriter handover_;
        Fragment kept_{};
        bool has_kept_ = false;
    };
};

}  // namespace weft::detail::sm90
