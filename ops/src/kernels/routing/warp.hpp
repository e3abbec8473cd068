#pragma once

// Loops that the lanes of a warp share, or the threads of a block. On the CPU one thread runs each whole
// loop, with its sums in the same order.

#include <algorithm>
#include <array>
#include <cstdint>

#include "scalar.hpp"

namespace weft::detail {

/// Never fused with a product, so that every kernel that inlines a formula gives the same bits.
WEFT_HOST_DEVICE float add_rounded(float first, float second) {
#ifdef __CUDA_ARCH__
    return __fadd_rn(first, second);
#else
    return first + second;
#endif
}

/// All lanes make each call together, and all get its result.
struct Warp {
    static constexpr int size = 32;

    /// Calls visit(index) for each index below `count`, in the lane of that number modulo the size.
    template <class Visit>
    static WEFT_HOST_DEVICE void for_each(int count, const Visit& visit) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
        for (int index = lane(); index < count; index += step) {
            visit(index);
        }
    }

    /// Whether for_each() gives this lane that index.
    static WEFT_HOST_DEVICE bool owns(int index) { return index % step == lane(); }

    /// Lets every lane read what the others have written.
    static WEFT_HOST_DEVICE void sync() {
#ifdef __CUDA_ARCH__
        __syncwarp();
#endif
    }

    /// Of term(index): through each lane's indices, then over the lanes as a tree.
    template <class Term>
    static WEFT_HOST_DEVICE float sum(int count, const Term& term) {
#ifdef __CUDA_ARCH__
        float total = 0;
        for_each(count, [&](int index) { total = add_rounded(total, term(index)); });
#pragma unroll
        for (int distance = size / 2; distance > 0; distance /= 2) {
            total = add_rounded(total, __shfl_xor_sync(all, total, distance));
        }
        return total;
#else
        std::array<float, size> totals{};
        for_each(count, [&](int index) { totals[index % size] += term(index); });
        for (int distance = size / 2; distance > 0; distance /= 2) {
            for (int low = 0; low < distance; ++low) {
                totals[low] += totals[low + distance];
            }
        }
        return totals[0];
#endif
    }

    /// Of the lanes' values.
    static WEFT_HOST_DEVICE std::uint32_t largest(std::uint32_t value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
        value = __reduce_max_sync(all, value);
#elif defined(__CUDA_ARCH__)
        for (int distance = size / 2; distance > 0; distance /= 2) {
            value = std::max(value, __shfl_xor_sync(all, value, distance));
        }
#endif
        return value;
    }

    /// Calls use(index, the sum of the values before it), which may overwrite that value. Returns the sum of
    /// all.
    template <class Value, class Use>
    static WEFT_HOST_DEVICE std::int32_t scan(int count, const Value& value_of, const Use& use) {
        const int run = ceil_div(count, step);
        const int begin = lane() * run;
        const int end = begin + run < count ? begin + run : count;
        std::int32_t before = 0;
#ifdef __CUDA_ARCH__
        std::int32_t own = 0;
        for (int index = begin; index < end; ++index) {
            own += value_of(index);
        }
        before = own;
#pragma unroll
        for (int distance = 1; distance < size; distance *= 2) {
            const std::int32_t lower = __shfl_up_sync(all, before, distance);
            before += lane() >= distance ? lower : 0;
        }
        before -= own;
#endif
        for (int index = begin; index < end; ++index) {
            const std::int32_t value = value_of(index);
            use(index, before);
            before += value;
        }
#ifdef __CUDA_ARCH__
        before = __shfl_sync(all, before, size - 1);
#endif
        return before;
    }

    /// As if it called use(index, counters[key_of(index)]++) for one index after another. It skips a key of
    /// -1.
    template <class Key, class Use>
    static WEFT_HOST_DEVICE void count_off(int count, std::int32_t* counters, const Key& key_of,
                                           const Use& use) {
        for (int first = 0; first < count; first += step) {
            const int index = first + lane();
            const std::int32_t key = index < count ? key_of(index) : -1;
            std::int32_t place = key < 0 ? 0 : counters[key];
            bool is_last = true;
#ifdef __CUDA_ARCH__
            const unsigned alike = __match_any_sync(all, key);
            place += __popc(alike & ((1U << lane()) - 1));
            is_last = alike >> lane() == 1;
#endif
            sync();
            if (key >= 0) {
                if (is_last) {
                    counters[key] = place + 1;
                }
                use(index, place);
            }
            sync();
        }
    }

    /// A value for each index below PerLane times the size, in the registers of the lane that owns it.
    template <int PerLane>
    class Held;

private:
#ifdef __CUDA_ARCH__
    static constexpr unsigned all = 0xffffffffU;
    static constexpr int step = size;
#else
    static constexpr int step = 1;
#endif

    static WEFT_HOST_DEVICE int lane() {
#ifdef __CUDA_ARCH__
        return static_cast<int>(threadIdx.x % size);
#else
        return 0;
#endif
    }
};

template <int PerLane>
class Warp::Held {
public:
    template <class Value>
    WEFT_HOST_DEVICE explicit Held(const Value& value_of) {
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
        for (int place = 0; place < places; ++place) {
            values_[place] = value_of(lane() + place * step);
        }
    }

    WEFT_HOST_DEVICE void set(int index, std::uint32_t value) {
        for (int place = 0; place < places; ++place) {
            values_[place] = lane() + place * step == index ? value : values_[place];
        }
    }

    /// Calls visit(index, value) for this lane's.
    template <class Visit>
    WEFT_HOST_DEVICE void for_each(const Visit& visit) const {
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
        for (int place = 0; place < places; ++place) {
            visit(lane() + place * step, values_[place]);
        }
    }

private:
    static constexpr int places = PerLane * size / step;

    std::uint32_t values_[places];
};

/// All threads make each call together.
struct ThreadBlock {
    static constexpr int size = 512;

    /// Calls visit(index) for each index below `count`, with `Lanes` threads for each. All threads then see
    /// what it wrote.
    template <int Lanes = 1, class Visit>
    static WEFT_HOST_DEVICE void for_each(int count, const Visit& visit) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
        for (int index = static_cast<int>(threadIdx.x / Lanes); index < count; index += size / Lanes) {
            visit(index);
        }
        __syncthreads();
#else
        for (int index = 0; index < count; ++index) {
            visit(index);
        }
#endif
    }
};

}  // namespace weft::detail
