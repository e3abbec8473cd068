#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <weft/shape.hpp>

namespace weft {

/// A split of [0, total) into consecutive ranges, one per rank. Ranges may be unequal or empty.
class Partition {
public:
    /// As even as whole units of `multiple_of` allow; lower ranks take the units left over.
    /// Throws InvalidArgument unless `multiple_of` divides `total`.
    static Partition balanced(std::int64_t total, int parts, std::int64_t multiple_of = 1);
    static Partition from_sizes(std::span<const std::int64_t> sizes);

    int parts() const { return static_cast<int>(bounds_.size()) - 1; }
    std::int64_t total() const { return bounds_.back(); }
    Range range(int part) const;
    std::int64_t size(int part) const { return range(part).size(); }
    std::int64_t largest_size() const;
    /// Whether all parts have one size.
    bool is_even() const { return largest_size() * parts() == total(); }

    friend bool operator==(const Partition&, const Partition&) = default;

private:
    explicit Partition(std::vector<std::int64_t> bounds);

    std::vector<std::int64_t> bounds_;  // parts + 1 rising values, from 0.
};

}  // namespace weft
