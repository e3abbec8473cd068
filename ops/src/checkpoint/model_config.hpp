#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include <weft/activation.hpp>
#include <weft/parameter.hpp>

namespace weft::detail {

/// How a family of models stores its MLPs: as "<root><blocks>.<layer>.mlp.<module>.weight" and ".bias".
struct MlpNaming {
    std::string_view root;  ///< Left out by a model that was saved without its head.
    std::string_view blocks;
    std::string_view up;
    std::string_view gate;  ///< Empty if there is none.
    std::string_view down;
    WeightLayout layout;
};

/// What config.json says of the MLPs. A size that it leaves out is taken from the tensors.
struct ModelConfig {
    std::string model_type{};
    MlpNaming naming{};
    Activation activation = Activation::gelu_tanh;
    bool bias = false;
    std::optional<std::int64_t> layers{};
    std::optional<std::int64_t> width{};
    std::optional<std::int64_t> hidden{};
};

/// Throws FileError for a model whose MLP Weft does not compute.
ModelConfig read_model_config(const std::filesystem::path& path);

}  // namespace weft::detail
