#pragma once

// Finding NaN and infinity. The tensors are dense, and f32 or bf16.

#include <span>
#include <string>

#include <weft/sharded_files.hpp>

namespace llama {

/// Queues setting `flag`, which is one i64, to 1 if a value is not finite. Otherwise it is left as it is.
void flag_non_finite(const weft::TensorView& values, const weft::TensorView& flag, weft::Stream& stream);

/// Collective, and waits. The name of a tensor that is not finite on some rank, or nothing.
std::string find_non_finite(const weft::Group& group, std::span<const weft::ShardedTensor> tensors,
                            weft::Stream& stream);

/// Collective, and waits. For tensors that were just loaded: throws weft::FileError on all ranks if one is
/// not finite.
void refuse_non_finite(const weft::Group& group, std::span<const weft::ShardedTensor> tensors,
                       weft::Stream& stream);

}  // namespace llama
