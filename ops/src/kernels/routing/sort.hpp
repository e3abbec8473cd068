#pragma once

// A stable sort of the tokens' slots by expert. Each slot whose expert is this rank's gets a row. Few slots
// take one block, and others a counting sort in four passes. Both give the same result, with no atomic
// operation.

#include "kernels/routing/choice.hpp"

namespace weft::detail {

/// What either sort reads and writes. Slots are numbered token by token.
struct SlotSort {
    WEFT_HOST_DEVICE int slots() const { return tokens * top_k; }
    WEFT_HOST_DEVICE std::int32_t id(int slot) const { return ids[slot / top_k][slot % top_k]; }
    WEFT_HOST_DEVICE std::int32_t& row(int slot) const { return rows[slot / top_k][slot % top_k]; }
    WEFT_HOST_DEVICE bool holds(std::int32_t expert) const {
        return expert >= held.begin && expert < held.end;
    }

    /// Gives a slot its row, or -1.
    WEFT_HOST_DEVICE void place(int slot, std::int32_t at) const {
        row(slot) = at;
        if (at >= 0) {
            row_tokens[at] = slot / top_k;
            row_weights[at] = *weights.address<float>(slot / top_k, slot % top_k);
        }
    }

    Slots ids{};
    MatrixRef weights{};  ///< f32 [tokens, top_k]
    int tokens = 0;
    int top_k = 0;
    int experts = 0;
    Range held{};  ///< This rank's experts.

    // Outputs.

    std::int32_t* loads = nullptr;    ///< [experts]
    std::int32_t* offsets = nullptr;  ///< [held + 1]
    Slots rows{};
    std::int32_t* row_tokens = nullptr;
    float* row_weights = nullptr;
};

/// The whole sort by one block, which may choose the experts first. A slot's key is its expert and then its
/// number, and its place is how many keys are smaller.
struct SortFewSlots {
    static constexpr int lanes = ThreadBlock::size;
    static constexpr int most_slots = 512;
    static constexpr int most_experts = 1024;
    static constexpr int most_chosen_tokens = ThreadBlock::size / Warp::size;
    static constexpr int most_chosen_logits = 2048;  ///< Past this, one SM takes longer than another launch.

    static bool takes(const SlotSort& sort) {
        return sort.slots() <= most_slots && sort.experts <= most_experts;
    }

    WEFT_HOST_DEVICE std::int64_t count() const { return 1; }

    WEFT_HOST_DEVICE void operator()(std::int64_t /*item*/) const {
        struct alignas(16) FourKeys {
            std::int32_t keys[4];
        };
        struct Scratch {
            FourKeys fours[most_slots / 4];
            std::int32_t smaller[most_slots + most_experts + 1];  // Than each slot, then each expert's first.
        };
#ifdef __CUDA_ARCH__
        __shared__ Scratch scratch;
#else
        Scratch scratch;
#endif
        const int slots = sort.slots();
        const int fours = ceil_div(slots, 4);
        const auto key = [&](int slot) -> std::int32_t& { return scratch.fours[slot / 4].keys[slot % 4]; };

        ThreadBlock::for_each<Warp::size>(static_cast<int>(choice.tokens), choice);
        ThreadBlock::for_each(4 * fours, [&](int slot) {
            const std::int32_t id = slot < slots ? sort.id(slot) : -1;
            key(slot) = id < 0 ? INT32_MAX : id * most_slots + slot;
        });
        ThreadBlock::for_each(slots + sort.experts + 1, [&](int item) {
            const std::int32_t own = item < slots ? key(item) : (item - slots) * most_slots;
            std::int32_t smaller = 0;
            for (int four = 0; four < fours; ++four) {
                const FourKeys others = scratch.fours[four];
                for (const std::int32_t other : others.keys) {
                    smaller += other < own ? 1 : 0;
                }
            }
            scratch.smaller[item] = smaller;
        });
        const std::int32_t* starts = scratch.smaller + slots;
        ThreadBlock::for_each(slots + sort.experts + 1, [&](int item) {
            const std::int32_t row = scratch.smaller[item] - starts[sort.held.begin];
            const int expert = item - slots;
            if (expert < 0) {
                sort.place(item, sort.holds(key(item) / most_slots) ? row : -1);
                return;
            }
            if (expert < sort.experts) {
                sort.loads[expert] = starts[expert + 1] - starts[expert];
            }
            if (expert >= sort.held.begin && expert <= sort.held.end) {
                sort.offsets[expert - sort.held.begin] = row;
            }
        });
    }

    SlotSort sort{};
    ChooseExperts choice{};  ///< Of all the tokens, or of none.
};

/// The slots in chunks, for the counting sort.
struct SlotChunks {
    static constexpr int tokens_per_chunk = 32;

    WEFT_HOST_DEVICE std::int64_t chunks() const {
        return ceil_div<std::int64_t>(sort.tokens, tokens_per_chunk);
    }
    WEFT_HOST_DEVICE int slots_per_chunk() const { return tokens_per_chunk * sort.top_k; }
    WEFT_HOST_DEVICE std::int32_t* counts_of(std::int64_t chunk) const {
        return counts + chunk * sort.experts;
    }

    SlotSort sort{};
    std::int32_t* counts = nullptr;  ///< Scratch [chunks, experts].
};

/// An item is a chunk. It counts each expert's slots, and leaves in `rows` each slot's place among them.
struct CountSlots : SlotChunks {
    static constexpr int lanes = Warp::size;

    WEFT_HOST_DEVICE std::int64_t count() const { return chunks(); }

    WEFT_HOST_DEVICE void operator()(std::int64_t chunk) const {
        const int first = static_cast<int>(chunk) * slots_per_chunk();
        Warp::for_each(sort.experts, [&](int expert) { counts_of(chunk)[expert] = 0; });
        Warp::sync();
        Warp::count_off(
            std::min(slots_per_chunk(), sort.slots() - first), counts_of(chunk),
            [&](int slot) { return sort.id(first + slot); },
            [&](int slot, std::int32_t place) { sort.row(first + slot) = place; });
    }
};

/// An item is an expert. Each of its counts becomes the sum of those before it.
struct ScanCounts : SlotChunks {
    static constexpr int lanes = Warp::size;

    WEFT_HOST_DEVICE std::int64_t count() const { return sort.experts; }

    WEFT_HOST_DEVICE void operator()(std::int64_t expert) const {
        const std::int32_t load = Warp::scan(
            static_cast<int>(chunks()), [&](int chunk) { return counts_of(chunk)[expert]; },
            [&](int chunk, std::int32_t before) { counts_of(chunk)[expert] = before; });
        if (Warp::owns(0)) {
            sort.loads[expert] = load;
        }
    }
};

/// The one item writes the offsets.
struct ScanLoads : SlotChunks {
    static constexpr int lanes = Warp::size;

    WEFT_HOST_DEVICE std::int64_t count() const { return 1; }

    WEFT_HOST_DEVICE void operator()(std::int64_t /*item*/) const {
        const auto held = static_cast<int>(sort.held.size());
        const std::int32_t rows = Warp::scan(
            held, [&](int index) { return sort.loads[sort.held.begin + index]; },
            [&](int index, std::int32_t before) { sort.offsets[index] = before; });
        if (Warp::owns(0)) {
            sort.offsets[held] = rows;
        }
    }
};

/// An item is a slot.
struct PlaceSlots : SlotChunks {
    static constexpr int lanes = 1;

    WEFT_HOST_DEVICE std::int64_t count() const { return sort.slots(); }

    WEFT_HOST_DEVICE void operator()(std::int64_t item) const {
        const auto slot = static_cast<int>(item);
        const std::int32_t id = sort.id(slot);
        sort.place(slot, sort.holds(id) ? sort.offsets[id - sort.held.begin] +
                                              counts_of(slot / slots_per_chunk())[id] + sort.row(slot)
                                        : -1);
    }
};

/// Within an expert the rows are in the order of their tokens, so a range of tokens is a range of rows. This
/// finds it for each expert, by bisection. An item is one end of one.
struct FindRows {
    static constexpr int lanes = 1;

    WEFT_HOST_DEVICE std::int64_t count() const { return 2 * experts; }

    WEFT_HOST_DEVICE void operator()(std::int64_t item) const {
        const std::int64_t token = item < experts ? tokens.begin : tokens.end;
        std::int32_t low = offsets[item % experts];
        std::int32_t high = offsets[item % experts + 1];
        while (low < high) {
            const std::int32_t middle = low + (high - low) / 2;
            if (row_tokens[middle] < token) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        bounds[item] = low;
    }

    std::int64_t experts = 0;  ///< This rank's.
    const std::int32_t* offsets = nullptr;
    const std::int32_t* row_tokens = nullptr;
    Range tokens{};
    std::int32_t* bounds = nullptr;  ///< Output [2, experts]: the begins, then the ends.
};

}  // namespace weft::detail
