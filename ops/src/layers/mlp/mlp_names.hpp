#pragma once

// What the validation of an MLP and that of an expert share.

#include <array>
#include <string>

#include <weft/activation.hpp>

#include "layers/common/calls.hpp"

namespace weft::detail {

/// The names of one linear map's tensors, with a prefix. Making them allocates, so keep them static.
class PrefixedNames {
public:
    explicit PrefixedNames(const std::string& prefix) {
        auto text = texts_.begin();
        for (std::string_view* name :
             {&names.weight, &names.bias, &names.weight_gradient, &names.bias_gradient, &names.weight_scale,
              &names.weight_zero_point, &names.input_scale, &names.lora_a, &names.lora_b}) {
            *name = *text++ = prefix + std::string(*name);
        }
    }
    PrefixedNames(const PrefixedNames&) = delete;
    PrefixedNames& operator=(const PrefixedNames&) = delete;

    LinearNames names;

private:
    std::array<std::string, sizeof(LinearNames) / sizeof(std::string_view)> texts_;
};

struct MlpNames {
    explicit MlpNames(const std::string& prefix)
        : up(prefix + "up."), gate(prefix + "gate."), down(prefix + "down.") {}

    PrefixedNames up;
    PrefixedNames gate;
    PrefixedNames down;
};

inline bool has_any_tensor(const LinearTensors& linear) {
    return linear.weight || linear.bias || linear.weight_gradient || linear.bias_gradient || linear.lora_a;
}

/// For an activation that is not gated.
inline void check_no_gate(const Check& check, const LinearTensors& gate, Activation activation) {
    check.that(!has_any_tensor(gate), "a gate was given, but {} has none", to_string(activation));
}

}  // namespace weft::detail
