#pragma once

// How a warp takes indices in the order of their keys.

#include <cmath>

#include "kernels/routing/warp.hpp"

namespace weft::detail {

/// A place in a strict order: larger keys first, then lower indices. NaN counts as minus infinity, so any
/// keys give distinct indices. An earlier place has larger bits.
class Ranked {
public:
    /// For an index that takes no part. Those of every key are larger.
    static constexpr std::uint32_t no_key = 0;

    static WEFT_HOST_DEVICE std::uint32_t bits_of(float key) {
        const auto bits = bits_as<std::uint32_t>(add_rounded(fmaxf(key, -INFINITY), 0.0F));  // -0 becomes 0.
        return (bits & sign) == 0 ? bits | sign : ~bits;
    }
    static WEFT_HOST_DEVICE Ranked before_all() { return {~0U, ~0U}; }

    WEFT_HOST_DEVICE float key() const {
        return bits_as<float>((high() & sign) == 0 ? ~high() : high() ^ sign);
    }
    WEFT_HOST_DEVICE int index() const { return static_cast<int>(~low()); }

    /// The first that follows this one, among the indices of `keys` that are wanted.
    template <class Keys, class Wanted>
    WEFT_HOST_DEVICE Ranked next(const Keys& keys, const Wanted& is_wanted) const {
        Ranked best{0, 0};
        keys.for_each([&](int index, std::uint32_t key_bits) {
            const Ranked ranked{is_wanted(index) ? key_bits : no_key, ~static_cast<std::uint32_t>(index)};
            best.bits_ = ranked.bits_ < bits_ && ranked.bits_ > best.bits_ ? ranked.bits_ : best.bits_;
        });
        const std::uint32_t largest = Warp::largest(best.high());
        return {largest, Warp::largest(best.high() == largest ? best.low() : 0)};
    }
    template <class Keys>
    WEFT_HOST_DEVICE Ranked next(const Keys& keys) const {
        return next(keys, [](int /*index*/) { return true; });
    }

private:
    static constexpr std::uint32_t sign = 0x80000000U;

    WEFT_HOST_DEVICE Ranked(std::uint32_t high, std::uint32_t low) : bits_(std::uint64_t{high} << 32 | low) {}

    WEFT_HOST_DEVICE std::uint32_t high() const { return static_cast<std::uint32_t>(bits_ >> 32); }
    WEFT_HOST_DEVICE std::uint32_t low() const { return static_cast<std::uint32_t>(bits_); }

    std::uint64_t bits_;
};

/// Stands in for Warp::Held where the keys are too many, and finds them anew each time.
template <class Key>
struct UnheldKeys {
    template <class Visit>
    WEFT_HOST_DEVICE void for_each(const Visit& visit) const {
        Warp::for_each(count, [&](int index) { visit(index, Ranked::bits_of(key_of(index))); });
    }

    int count;
    const Key& key_of;
};

/// Calls use(keys) with key_of(index) for each index below `count`, as Ranked::next takes them.
template <int PerLane = 2, class Key, class Use>
WEFT_HOST_DEVICE void with_keys(int count, const Key& key_of, const Use& use) {
    if constexpr (PerLane > 16) {
        use(UnheldKeys<Key>{count, key_of});
    } else if (count > PerLane * Warp::size) {
        with_keys<2 * PerLane>(count, key_of, use);
    } else {
        // Without a branch, all the loads are in flight at once.
        use(Warp::Held<PerLane>([&](int index) {
            const std::uint32_t bits = Ranked::bits_of(key_of(index < count ? index : 0));
            return index < count ? bits : Ranked::no_key;
        }));
    }
}

}  // namespace weft::detail
