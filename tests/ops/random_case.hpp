#pragma once

// Seeded random cases. WEFT_TEST_SEED picks other ones, and WEFT_TEST_ROUNDS multiplies their number.

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <iterator>
#include <random>
#include <vector>

#include <weft/pipeline.hpp>

#include "reference/compare.hpp"

namespace weft::test {

/// Draws the same values on all ranks, and delays that differ by rank.
class RandomCase {
public:
    RandomCase(std::uint64_t seed, const std::vector<Group>& groups);

    /// Inclusive.
    std::int64_t between(std::int64_t low, std::int64_t high);
    bool one_in(int times) { return between(1, times) == 1; }
    bool coin() { return one_in(2); }
    template <class Choices>
    auto among(const Choices& choices) {
        return *std::next(std::begin(choices), between(0, std::ssize(choices) - 1));
    }
    template <class T>
    T among(std::initializer_list<T> choices) {
        return among<std::initializer_list<T>>(choices);
    }
    /// Often 0, 1 or a multiple of 8.
    std::int64_t size(std::int64_t most);
    DType compute_type() { return among({DType::f32, DType::f16, DType::bf16}); }
    Overlap overlap() { return among({Overlap::off, Overlap::ring, Overlap::peer}); }
    /// For random_matrix() and the like.
    std::uint64_t seed() { return static_cast<std::uint64_t>(between(0, 1 << 30)); }
    /// A size() for each rank of the group. Often they are equal.
    Partition partition(std::int64_t most);
    Layout layout();
    /// The one draw that differs by rank.
    Layout own_layout();

    /// Of a random size. The world's other ranks run the same case in a group of their own.
    const Group& group() const { return group_; }
    /// All that group() is drawn from.
    const std::vector<Group>& groups() const { return groups_; }
    Stream& stream() { return stream_; }

    /// Collective. Holds up the stream, the group's own stream and that of its peer memory, each for a random
    /// time from now.
    void delay(const Group& group);
    void delay() { delay(group_); }
    /// Waits until no delay is in flight. An MPI call of the test's own could otherwise deliver its messages,
    /// in an order that ThreadSanitizer cannot see.
    void end_delays() { side_stream_.synchronize(); }
    /// Collective. An input that is still NaN when the host goes on, behind a delay(). Make it after the
    /// call's other tensors, since making one waits for the stream.
    GuardedTensor late_input(const Matrix& values, DType dtype, const Layout& layout);

private:
    void maybe_hold_up(Stream& stream);

    std::mt19937_64 shared_;
    std::mt19937_64 own_;
    std::vector<Group> groups_;
    Group group_;
    Stream stream_;
    Stream side_stream_;
};

/// Runs `count` cases; fewer where ranks take turns on a GPU.
void for_random_cases(int count, const std::function<void(RandomCase&)>& check);

}  // namespace weft::test
