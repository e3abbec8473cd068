#include "nccl/write_word.hpp"

namespace weft::detail {
namespace {

__global__ void write_word(volatile std::uint64_t* word, std::uint64_t value) {
    *word = value;
}

}  // namespace

cudaError_t launch_write_word(std::uint64_t* word, std::uint64_t value, cudaStream_t stream) {
    write_word<<<1, 1, 0, stream>>>(word, value);
    return cudaGetLastError();
}

}  // namespace weft::detail
