#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "gemm/task.hpp"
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

/// All that a plan depends on: shapes, layouts, types, alignments and options.
class PlanKey {
public:
    /// Approximate keys put sizes in four classes per doubling, so that a new token count is seldom a new
    /// key.
    enum class Sizes : std::uint8_t { exact, approximate };

    explicit PlanKey(Sizes sizes) : sizes_(sizes) {}

    template <class Number>
    void add(Number number) {
        words_.push_back(static_cast<std::int64_t>(number));
    }

    void add(const GemmPolicy& policy) {
        add(policy.tune);
        add(policy.allow_tf32);
        add(policy.max_sms);
        add(policy.path);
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

    friend bool operator<(const PlanKey& left, const PlanKey& right) { return left.words_ < right.words_; }

private:
    Sizes sizes_;
    std::vector<std::int64_t> words_;
};

/// Keeps the choices used most recently. They are plain values, so evicting one frees nothing that queued or
/// captured work uses. Thread-safe.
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

    std::mutex mutex_;
    std::map<PlanKey, Entry> entries_;
    std::list<const PlanKey*> by_age_;  // Oldest first.
};

}  // namespace weft::detail
