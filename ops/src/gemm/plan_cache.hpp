#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#include <weft/gemm.hpp>

#include "scalar.hpp"

namespace weft::detail {

/// The largest power of two that divides `value`, up to `limit`.
inline std::int64_t alignment_of(std::int64_t value, std::int64_t limit) {
    return value == 0 ? limit : std::min(value & -value, limit);
}

/// 256 bytes, which cuBLASLt may rely on, or else up to the 16 that vector loads need.
inline std::int64_t pointer_alignment(const TensorView& view) {
    const std::int64_t alignment = alignment_of(reinterpret_cast<std::intptr_t>(view.data()), 256);
    return alignment == 256 ? alignment : std::min<std::int64_t>(alignment, 16);
}

/// All that a plan depends on (shapes, layouts, types, alignments and options) as a digest of 128 bits.
class PlanKey {
public:
    /// Approximate keys put sizes in four classes per doubling, so that a new token count is seldom a new
    /// key.
    enum class Sizes : std::uint8_t { exact, approximate };

    explicit PlanKey(Sizes sizes) : sizes_(sizes) {}

    template <class Number>
    void add(Number number) {
        const auto word = static_cast<std::uint64_t>(number);
        low_ = mix(low_ ^ word);
        high_ = mix(high_ + std::rotl(word, 29));
    }

    void add(const GemmPolicy& policy) {
        add(policy.tune);
        add(policy.allow_tf32);
        add(policy.max_sms);
        add(policy.path);
        add(policy.invariant);
    }

    void add(const TensorView& view) {
        add(view.axes());
        if (!view) {
            return;
        }
        add(view.dtype());
        add(pointer_alignment(view));
        for (int axis = 0; axis < view.axes(); ++axis) {
            const std::int64_t size = view.size(axis);
            const std::int64_t stride = view.stride(axis);
            if (sizes_ == Sizes::exact) {
                add(size);
                add(stride);
            } else {
                const int dropped_bits =
                    std::max(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(size))) - 3, 0);
                add(ceil_div(size, std::int64_t{1} << dropped_bits) << dropped_bits);
                add(stride == 1 ? -alignment_of(size, 8) : alignment_of(stride, 8));
            }
        }
    }

    friend bool operator==(const PlanKey&, const PlanKey&) = default;
    std::size_t hash() const { return low_; }

private:
    /// SplitMix64's step: one to one, and every bit depends on every other.
    static std::uint64_t mix(std::uint64_t state) {
        state += 0x9e3779b97f4a7c15U;
        state = (state ^ (state >> 30)) * 0xbf58476d1ce4e5b9U;
        state = (state ^ (state >> 27)) * 0x94d049bb133111ebU;
        return state ^ (state >> 31);
    }

    Sizes sizes_;
    std::uint64_t low_ = 1;
    std::uint64_t high_ = 2;
};

/// Keeps the choices used most recently. They own no device memory, so evicting one frees nothing that queued
/// or captured work uses. Thread-safe.
template <class Choice>
class PlanCache {
public:
    std::optional<Choice> find(const PlanKey& key) {
        const std::lock_guard lock(mutex_);
        const auto found = entries_.find(key);
        if (found == entries_.end()) {
            return std::nullopt;
        }
        by_age_.splice(by_age_.end(), by_age_, found->second.age);
        return found->second.choice;
    }

    void insert(const PlanKey& key, const Choice& choice) {
        const std::lock_guard lock(mutex_);
        const auto [entry, is_new] = entries_.try_emplace(key);
        entry->second.choice = choice;
        if (is_new) {
            entry->second.age = by_age_.insert(by_age_.end(), &entry->first);
        }
        if (entries_.size() > capacity) {
            entries_.erase(entries_.find(*by_age_.front()));
            by_age_.pop_front();
        }
    }

private:
    static constexpr std::size_t capacity = 4096;

    struct Entry {
        Choice choice{};
        std::list<const PlanKey*>::iterator age;
    };

    struct Hash {
        std::size_t operator()(const PlanKey& key) const { return key.hash(); }
    };

    std::mutex mutex_;
    std::unordered_map<PlanKey, Entry, Hash> entries_;
    std::list<const PlanKey*> by_age_;  // Oldest first.
};

}  // namespace weft::detail
