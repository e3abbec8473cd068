#pragma once

// An activation's gradient. Each epilogue warp is alone on its scheduler, so nothing else
// covers its waits. The saved values therefore wait in shared memory, not in registers: short of those, ptxas
// finishes one element before it starts the next, and the warp sits out every special-function instruction.

#include "gemm/sm90/epilogues/activation_packet.cuh"
#include "gemm/sm90/epilogues/handed_over.cuh"

namespace weft::detail::sm90 {

/// Brings a lane's packets of z and the gate into places of its own in shared memory, a sweep ahead of their
/// use.
template <class T, bool Gated, class AnySweep>
class SavedQueue {
public:
    static constexpr int batch = 2;  ///< Steps that go together.
    using Batch = std::array<SavedPacket<PackedAccess<T>>, batch>;

    __device__ __forceinline__ SavedQueue(const GradientMatrices& matrices, const AnySweep& fetched,
                                          std::byte* memory)
        : fetched_(fetched),
          z_(matrices.z, fetched),
          gate_(matrices.gate, fetched),
          places_(reinterpret_cast<uint4*>(memory) + threadIdx.x) {}

    /// Replaces a batch that has been read with that of the `fetched` sweep. Call it for each, in order.
    __device__ __forceinline__ void fetch(int first) const {
#pragma unroll
        for (int step = first; step < first + batch; ++step) {
            start_copy_if(fetched_.has(step), &places_[step * lanes], z_.address(step));
            if constexpr (Gated) {
                start_copy_if(fetched_.has(step), &places_[step * lanes + gate_offset], gate_.address(step));
            }
        }
        commit_copies();
    }

    /// The oldest batch that fetch() has not replaced. Past the sweep's end it reads other shared memory, to
    /// no effect.
    __device__ __forceinline__ Batch read(int first) const {
        wait_for_copies<batches - 1>();
        Batch saved;
#pragma unroll
        for (int i = 0; i < batch; ++i) {
            const uint4* place = &places_[(first + i) * lanes];
            saved[i] = {place[0], Gated ? place[gate_offset] : uint4{}};
        }
        return saved;
    }

private:
    static constexpr int lanes = epilogue_warps * warp_size;
    static constexpr int gate_offset = block_rows * AnySweep::lanes_per_row;
    static constexpr int batches = ceil_div(AnySweep::steps, batch);
    static_assert((Gated ? 2 : 1) * gate_offset * sizeof(uint4) <= saved_queue_bytes);

    const AnySweep& fetched_;
    SweptMatrix<PackedAccess<T>, AnySweep> z_, gate_;
    uint4* places_;
};

/// Finishes all the block's Work. It sweeps a piece at a time, or when gated a box, so that the queue holds
/// one sweep. For each sweep, finisher.finish(piece, box, sweep, run) calls run(gradient), which calls
/// gradient.apply(step, products, saved) for each step.
template <class Kernel, bool Gated>
class GradientSweeps {
public:
    __device__ __forceinline__ GradientSweeps(const PersistentParams& params, typename Kernel::Shared& shared)
        : params_(params),
          memory_(shared.stages.data() + whole_sm_stage_bytes - saved_queue_bytes),
          sums_(shared.epilogue.handover) {}

    template <class Finisher>
    __device__ __forceinline__ void run(typename Kernel::Scheduler& scheduler, Finisher finisher) {
        const Axes& axes = params_.source.axes;
        Work work = scheduler.next();
        Piece piece = first_piece(work);
        const AnySweep first = sweep_of<AnySweep>(piece);
        const Queue queue(params_.backward, first, memory_);
#pragma unroll 1
        for (int step = 0; step < AnySweep::steps; step += Queue::batch) {
            queue.fetch(step);
        }
        int index = 0;
        int box = 0;
#pragma unroll 1
        while (work) {
            const Piece current = piece;
            const int current_box = box;
            box = (box + 1) % sweeps_per_piece;
            if (box == 0 && ++index < Tile::pieces(axes, work)) {
                piece = Tile::piece(axes, work, index);
            } else if (box == 0) {
                index = 0;
                work = scheduler.next();
                piece = first_piece(work);
            }
            const auto sweep = sweep_of<AnySweep>(current, current_box);
            finisher.finish(current, current_box, sweep, [&](auto& gradient) {
                run_sweep(gradient, sweep, current_box, sweep_of<AnySweep>(piece, box));
            });
        }
    }

private:
    using Tile = typename Kernel::Tile;
    using T = typename Kernel::Element;
    using AnySweep = std::conditional_t<Gated, BoxSweep, PanelSweep>;
    using Queue = SavedQueue<T, Gated, AnySweep>;
    static constexpr int sweeps_per_piece = Gated ? boxes_per_panel : 1;

    /// Empty past the last Work.
    __device__ __forceinline__ Piece first_piece(const Work& work) const {
        return work ? Tile::piece(params_.source.axes, work, 0) : Piece{};
    }

    template <class Gradient>
    __device__ __forceinline__ void run_sweep(Gradient& gradient, const AnySweep& current, int box,
                                              const AnySweep& following) {
        const Queue queue(params_.backward, following, memory_);
        typename Queue::Batch next = queue.read(0);
        sums_.wait();
#pragma unroll 1
        for (int first = 0; first < AnySweep::steps; first += Queue::batch) {
            const typename Queue::Batch saved = next;
            std::array<uint4, Queue::batch> products;
#pragma unroll
            for (int i = 0; i < Queue::batch; ++i) {
                products[i] = sums_.rounded(current, first + i, box);
            }
            queue.fetch(first);
            next = queue.read(first + Queue::batch);
#pragma unroll
            for (int i = 0; i < Queue::batch; ++i) {
                gradient.apply(first + i, products[i], saved[i]);
            }
        }
        if (box + 1 == sweeps_per_piece) {
            sums_.release();
        }
    }

    const PersistentParams& params_;
    std::byte* memory_;  // The end of the stages' memory, which the plan's StageLayout does without.
    HandoverReader sums_;
};

/// The finisher of an ActivationGradientEpilogue.
template <class T, Activation Kind, bool Rebuilds>
struct DenseGradients {
    template <class AnySweep, class Run>
    __device__ __forceinline__ void finish(const Piece& piece, int /*box*/, const AnySweep& sweep,
                                           const Run& run) const {
        GradientSweep<PackedAccess<T>, Kind, SigmoidFor<T>, Rebuilds, AnySweep> gradient(params.backward,
                                                                                         sweep);
        run(gradient);
        if (piece.rows.offset < piece.rows.end) {
            gradient.store_sums(params.partials,
                                piece.rows.unit * epilogue_warps + static_cast<int>(threadIdx.x) / warp_size);
        }
    }

    const PersistentParams& params;
};

struct GradientEpilogue : HandedOver<usual_epilogue_registers> {
    template <class Kernel>
    static __device__ __forceinline__ void finish(const PersistentParams& params,
                                                  typename Kernel::Shared& shared,
                                                  typename Kernel::Scheduler& scheduler) {
        visit_activation(params.activation, [&](auto kind) {
            visit_flag(static_cast<bool>(params.backward.output), [&](auto rebuilds) {
                using Finisher = DenseGradients<typename Kernel::Element, decltype(kind)::value,
                                                decltype(rebuilds)::value>;
                GradientSweeps<Kernel, is_gated(decltype(kind)::value)>(params, shared)
                    .run(scheduler, Finisher{params});
            });
        });
    }
};

}  // namespace weft::detail::sm90
