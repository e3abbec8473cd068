#pragma once

#include <cstdint>

#include <weft/context.hpp>

namespace weft::test {

/// The job that main() started, on the device that --device chose.
const Context& context();
/// For main().
void set_context(const Context* context);

/// How much of its matrix of options a test takes. Ranks that share a GPU without MPS take turns on it, at
/// milliseconds a collective, so by default they take a sample.
enum class Cases : std::uint8_t { all, sample, peer };

/// What --cases chose.
Cases chosen_cases();
/// For main().
void choose_cases(Cases cases);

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
