#pragma once

#include <weft/context.hpp>

namespace weft::test {

/// The job that main() started, on the device that --device chose.
const Context& context();
/// For main().
void set_context(const Context* context);

inline const Group& world() {
    return context().world();
}

inline const Device& device() {
    return context().device();
}

inline bool on_gpu() {
    return device().kind() == DeviceKind::cuda;
}

}  // namespace weft::test
