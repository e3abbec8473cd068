#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include <weft/config_value.hpp>

#include "checkpoint/families.hpp"
#include "checkpoint/formats/quantization_config.hpp"
#include "checkpoint/tensor_names.hpp"
#include "files/model_weights.hpp"

namespace weft::detail {

class StoredMoe;

struct CheckpointState {
    explicit CheckpointState(const std::filesystem::path& path);

    /// Its messages start with the folder.
    Check check() const { return Check(folder.native()); }
    /// The name under which a tensor is stored. Throws FileError if there is none.
    const std::string& stored_name(std::string_view name) const;
    /// "model.layers.3.". Throws InvalidArgument if the config has no such layer.
    std::string block_prefix(int layer) const;

    std::filesystem::path folder;
    ConfigValue config;
    ConfigValue text_config;  ///< The language model's settings, which may be all of `config`.
    ModelFamily family;       ///< The language model's.
    std::string model_type;
    MlpConfig mlp;
    QuantizationConfig quantization;
    ModelWeights tensors;
    TensorNames names;

    /// The mixture of experts that was found last. A layer's options and its load follow each other, and each
    /// would otherwise look up and check the tensors of hundreds of experts.
    struct LastMoe {
        std::mutex mutex;
        int layer = 0;
        std::shared_ptr<const StoredMoe> stored;
    };
    mutable LastMoe last_moe;

private:
    CheckpointState(const std::filesystem::path& path, const ConfigValue& whole);
    CheckpointState(std::filesystem::path path, const ConfigValue& whole, const TextModel& text);
};

}  // namespace weft::detail
