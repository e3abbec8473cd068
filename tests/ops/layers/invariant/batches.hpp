#pragma once

// Runs a model on a pool of tokens, and then on other batches of them, on other groups and with other
// options. Each token's result is compared with its first, bit by bit.

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <weft/norm.hpp>

#include "ops/random_case.hpp"
#include "support/catch.hpp"
#include "support/environment.hpp"

namespace weft::test {

/// What a rank holds of a batch's result.
struct HeldResult {
    Range rows;
    Matrix values;
    std::int64_t first_column = 0;
};

/// One forward of some tokens of the pool.
struct Batch {
    std::int64_t size() const { return std::ssize(tokens); }
    /// This rank's rows.
    Range own() const;

    /// The batch's rows of a matrix with a row for each token of the pool.
    Matrix all_of(const Matrix& pool) const;
    Tensor upload_own(const Matrix& pool, DType dtype) const;
    Tensor make_own(std::int64_t width, DType dtype) const { return {{own().size(), width}, dtype, stream}; }
    HeldResult own_result(const TensorView& y) const { return {own(), download(y, stream)}; }
    HeldResult whole_result(const TensorView& y, std::int64_t first_column = 0) const;

    std::string describe() const;

    Group group;
    Stream& stream;
    std::vector<std::int64_t> tokens;  ///< Their places in the pool.
    ForwardOptions options{};          ///< With a token_partition.
};

/// Builds its layers on the batch's group, with the same weights on any, and runs them.
using Model = std::function<std::vector<HeldResult>(const Batch&)>;

/// Skips the test on a GPU that refuses the option.
void need_invariance();

/// A GPU's invariant kernels take 16-bit types.
DType invariant_type(RandomCase& random);
/// Mostly a multiple of 8, which a GPU need not pad.
std::int64_t invariant_width(RandomCase& random, std::int64_t most);
std::int64_t pool_size();

/// With biases that are not 0, in whole slices.
ParameterOptions sliced_parameters(std::uint64_t seed);
/// One whose weight is not 1.
Norm random_norm(const Group& group, std::int64_t features, NormKind kind, DType dtype);

/// The whole pool on one rank.
Batch whole_pool(Stream& stream, bool invariant = true);

/// How many values differ in their bits from those that the same tokens had in the `first`, of the whole
/// pool.
std::int64_t differing_bits(const Batch& batch, const std::vector<HeldResult>& results,
                            const std::vector<HeldResult>& first);

/// Collective. Checks that the model keeps its bits in batches on each of the case's groups, with and without
/// sequence parallelism under each strategy, and that its values are `near` those without the option.
void check_invariant(RandomCase& random, const Model& model, const Tolerance& near);

/// Collective. The values that differ in such batches without the option, over all ranks.
std::int64_t differences_without_option(RandomCase& random, const Model& model);

}  // namespace weft::test
