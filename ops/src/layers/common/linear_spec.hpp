#pragma once

// Which part of each weight a rank holds.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <weft/group.hpp>
#include <weft/parameter.hpp>

#include "check.hpp"

namespace weft::detail {

/// One linear map of a layer, and this rank's part of it.
struct LinearSpec {
    std::string prefix{};  ///< Of the names of its parameters.
    Shard weight{};        ///< [out, in] in elements, or for a norm [out].
    std::optional<Shard> bias{};
    std::optional<Partition> replicas{};  ///< As in LinearTensors.
    WeightFormat format{};                ///< The shard cuts none of its blocks.
    int cut_axis = 0;                     ///< The axis of the weight that the ranks divide, or -1.
    /// This rank's part of a vector of such maps. Each tensor then has that as its first axis.
    std::optional<Shard> stack{};
    bool is_f32 = false;        ///< Whatever the options say.
    bool is_lone_bias = false;  ///< There is no weight. The bias is f32, starts at 0, and has no gradient.
    std::int64_t sliced_features = 0;  ///< As in LinearTensors.
};

/// Linear maps with one input, whose parameters are allocated side by side. A stack is a block by itself.
using LinearBlock = std::vector<LinearSpec>;

/// A weight of shape [out, in] of which this rank holds the output `features`.
LinearSpec column_spec(std::string prefix, const Shape& shape, Range features, bool bias,
                       const WeightFormat& format = {});
/// A weight of shape [out, in] of which this rank holds the input `features`. Every rank holds the bias.
LinearSpec row_spec(const Group& group, std::string prefix, const Shape& shape, Range features, bool bias,
                    const WeightFormat& format = {});

/// The same part as every rank of the group holds it.
Shard on_every_rank(Shard shard, const Group& group);

/// A shard of one of the spec's tensors, after the axis of its stack if it has one.
Shard stacked(const std::optional<Shard>& stack, Shard shard);

/// Where the ranks may cut some features.
struct FeatureCuts {
    std::int64_t multiple_of = 1;  ///< The user's.
    std::int64_t block = 1;        ///< No cut falls inside one of these, which need not divide the features.
    bool whole_slices = false;     ///< As in ParameterOptions.
};

/// All ranks' parts of the `total` features that the option `name` gives, which `multiple_of` must divide.
Partition split_features(const Check& check, const Group& group, std::string_view name, std::int64_t total,
                         const FeatureCuts& cuts);

/// The same for a vocabulary, which `multiple_of` need not divide: the last part that has ids ends short.
Partition split_vocabulary(const Check& check, const Group& group, std::string_view name, std::int64_t total,
                           const FeatureCuts& cuts);

}  // namespace weft::detail
