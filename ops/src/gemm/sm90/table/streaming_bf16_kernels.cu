#include "gemm/sm90/streaming/kernel.cuh"

namespace weft::detail::sm90 {

const void* streaming_kernel_for_bf16(bool is_tall) {
    return streaming_kernel_for<BFloat16>(is_tall);
}

}  // namespace weft::detail::sm90
