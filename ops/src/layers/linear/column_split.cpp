#include "layers/linear/column_split.hpp"

#include <string>
#include <utility>

#include "layers/common/parameter_gradients.hpp"
#include "layers/common/weight_formats.hpp"

namespace weft::detail {
namespace {

/// Q, K and V in whole KV groups.
LinearBlock split_heads(const Check& check, const Group& group, const ColumnLinearOptions& options) {
    const std::vector<std::int64_t>& outs = options.out_features;
    const std::int64_t heads = options.kv_heads;
    check.that(heads > 0, "kv_heads is {}, but cannot be negative", heads);
    check.that(outs.size() == 3, "with kv_heads the weights are Q, K and V, but there are {}", outs.size());
    check.that(options.multiple_of == 1, "multiple_of is {}, but kv_heads decides the split",
               options.multiple_of);
    check.that(outs[0] > 0 && outs[1] > 0 && outs[2] > 0 && outs[1] % heads == 0 && outs[2] % heads == 0 &&
                   outs[0] % outs[1] == 0,
               "Q, K and V have {}, {} and {} features, which do not make {} whole KV groups", outs[0],
               outs[1], outs[2], heads);

    Range own_heads = Partition::balanced(heads, group.size()).range(group.rank());
    std::optional<Partition> replicas;
    Range run{group.rank(), group.rank() + 1};
    if (heads < group.size()) {
        replicas = Partition::balanced(group.size(), static_cast<int>(heads));
        const int head = part_holding(*replicas, group.rank());
        own_heads = {head, head + 1};
        run = replicas->range(head);
    }
    const auto replica_count = static_cast<int>(run.size());
    const auto replica_index = static_cast<int>(group.rank() - run.begin);

    LinearBlock block;
    for (std::size_t j = 0; j < outs.size(); ++j) {
        const bool is_query = j == 0;
        Range features{own_heads.begin * (outs[j] / heads), own_heads.end * (outs[j] / heads)};
        if (is_query) {
            const Range part =
                Partition::balanced(features.size(), replica_count, outs[1] / heads).range(replica_index);
            features = {features.begin + part.begin, features.begin + part.end};
        }
        LinearSpec spec =
            column_spec(std::to_string(j) + ".", {outs[j], options.in_features}, features, options.bias);
        // Heads decide the split, so where they end inside a block of scales, all ranks take smaller blocks.
        const std::int64_t unit = outs[is_query && replicas ? 1 : j] / heads;
        spec.format = refined(format_of(check, options.parameters.formats, j, outs.size()), 0,
                              group.size() == 1 ? 0 : unit);
        if (!is_query) {
            spec.replicas = replicas;
            spec.weight.replicas = replica_count;
            spec.weight.replica_index = replica_index;
            if (spec.bias) {
                spec.bias->replicas = replica_count;
                spec.bias->replica_index = replica_index;
            }
        }
        block.push_back(std::move(spec));
    }
    return block;
}

FeatureCuts cuts_of(const ColumnLinearOptions& options, const WeightFormat& format) {
    return {options.multiple_of, cut_unit(format, 0), options.parameters.whole_slices};
}

LinearBlock split_evenly(const Check& check, const Group& group, const ColumnLinearOptions& options) {
    check.that(!options.out_features.empty(), "out_features is empty, but needs a size for each weight");
    LinearBlock block;
    for (const std::int64_t out : options.out_features) {
        const WeightFormat format =
            format_of(check, options.parameters.formats, block.size(), options.out_features.size());
        // A lone weight may be a language model's head. Several must stay aligned with each other.
        const Range features =
            options.out_features.size() == 1
                ? column_partition(check, group, options, 0).range(group.rank())
                : split_features(check, group, "out_features", out, cuts_of(options, format))
                      .range(group.rank());
        block.push_back(column_spec(std::to_string(block.size()) + ".", {out, options.in_features}, features,
                                    options.bias, format));
    }
    return block;
}

}  // namespace

Partition column_partition(const Check& check, const Group& group, const ColumnLinearOptions& options,
                           std::size_t weight) {
    const std::size_t count = options.out_features.size();
    check.that(weight < count, "there is no weight {}: the layer has {}", weight, count);
    check.that(options.kv_heads == 0, "with kv_heads, ranks may hold the same features: use features()");
    return split_vocabulary(check, group, "out_features", options.out_features[weight],
                            cuts_of(options, format_of(check, options.parameters.formats, weight, count)));
}

LinearBlock split_columns(const Check& check, const Group& group, const ColumnLinearOptions& options) {
    return options.kv_heads == 0 ? split_evenly(check, group, options) : split_heads(check, group, options);
}

}  // namespace weft::detail
