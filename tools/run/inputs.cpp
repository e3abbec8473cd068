#include "run/inputs.hpp"

#include <cctype>

#include <weft/checkpoint.hpp>

#include "run/request.hpp"

namespace weft::tools {
namespace {

std::string letters_of(std::string_view name) {
    std::string letters;
    for (const char character : name) {
        if (const auto code = static_cast<unsigned char>(character); std::isalpha(code) != 0) {
            letters += static_cast<char>(std::tolower(code));
        }
    }
    return letters;
}

}  // namespace

Shape Inputs::matrix_shape(const std::string& name) const {
    const Shape shape = file_.shape(name);
    require(shape.axes() == 2, "{}: tensor '{}' has shape {}, but a matrix is needed", path_, name,
            to_string(shape));
    return shape;
}

DType Inputs::working_type(const std::string& name, std::optional<DType> requested) const {
    const DType stored = file_.dtype(name);
    require(is_floating_point(stored), "{}: tensor '{}' is {}, but a floating-point type is needed", path_,
            name, to_string(stored));
    require(!is_fp8(stored), "{}: tensor '{}' is quantised to {}, but f32, f16 or bf16 is needed", path_,
            name, to_string(stored));
    require(requested || stored != DType::f64,
            "{}: tensor '{}' is f64: convert it with --dtype f32, f16 or bf16", path_, name);
    return requested.value_or(stored);
}

bool Inputs::has_all_or_none(const std::vector<std::string>& names) const {
    const bool has_first = has(names.front());
    for (const std::string& name : names) {
        require(has(name) == has_first,
                "{}: tensor '{}' is there but '{}' is missing: give all gradients or none", path_,
                has_first ? names.front() : name, has_first ? name : names.front());
    }
    return has_first;
}

Tensor Inputs::read(const std::string& name, const Shard& shard, DType dtype, Stream& stream) {
    Tensor part(shard.local_shape(), dtype, stream);
    file_.read(name, part, stream, {.shard = shard});
    read_.insert(name);
    return part;
}

void Inputs::load(const std::string& name, const Parameter& parameter, Stream& stream) {
    load_parameter(parameter, file_, name, stream);
    read_.insert(name);
}

std::vector<std::string> Inputs::unread() const {
    std::vector<std::string> names = file_.names();
    std::erase_if(names, [this](const std::string& name) { return read_.contains(name); });
    return names;
}

void Inputs::refuse_strays(const std::set<std::string_view>& stems, std::string_view expected) const {
    for (const std::string& name : unread()) {
        require(!stems.contains(letters_of(name)), "{}: tensor '{}' is ambiguous: {}", path_, name, expected);
    }
}

}  // namespace weft::tools
