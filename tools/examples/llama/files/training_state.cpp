#include "training_state.hpp"

#include <charconv>
#include <set>

#include <weft/error.hpp>

#include "../kernels/finite.hpp"

namespace llama {
namespace {

void refuse_left_overs(const weft::SafetensorsReader& file, const std::string& path,
                       const std::vector<weft::ShardedTensor>& wanted) {
    const std::vector<std::string> names = file.names();
    std::set<std::string> left(names.begin(), names.end());
    for (const weft::ShardedTensor& tensor : wanted) {
        left.erase(tensor.name);
    }
    if (!left.empty()) {
        throw weft::FileError(path + ": tensor '" + *left.begin() +
                              "' has no place in this model, so it was saved from another");
    }
}

}  // namespace

void save_training_state(const weft::Group& world, const std::vector<weft::ShardedTensor>& tensors,
                         std::int64_t step, const std::string& path, weft::Stream& stream) {
    weft::save_sharded(world, tensors, path, stream,
                       {.metadata = {{"format", "pt"}, {"step", std::to_string(step)}}});
}

std::int64_t load_training_state(const weft::Group& world, const std::vector<weft::ShardedTensor>& tensors,
                                 const std::string& path, weft::Stream& stream) {
    const weft::SafetensorsReader file(path);
    const std::string text = file.metadata().contains("step") ? file.metadata().at("step") : "";
    std::int64_t step = -1;
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data(), end, step).ptr != end || step < 0) {
        throw weft::FileError(path + ": it names no 'step', so --save did not write it");
    }
    refuse_left_overs(file, path, tensors);
    weft::load_sharded(tensors, file, stream);
    refuse_non_finite(world, tensors, stream);
    return step;
}

}  // namespace llama
