#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <weft/parameter.hpp>
#include <weft/safetensors.hpp>

namespace weft::tools {

/// The file behind --in. It notes which tensors are read, so that none is passed over in silence.
class Inputs {
public:
    explicit Inputs(const std::string& path) : path_(path), file_(path) {}

    const SafetensorsReader& file() const { return file_; }
    bool has(const std::string& name) const { return file_.contains(name); }
    /// The shape of a tensor that must have two axes.
    Shape matrix_shape(const std::string& name) const;
    /// The type that --dtype asks for, or else that of the tensor.
    DType working_type(const std::string& name, std::optional<DType> requested) const;
    /// Whether the tensors are there. Some but not all of them is bad input.
    bool has_all_or_none(const std::vector<std::string>& names) const;

    /// Reads a part of a tensor whose whole must have the shard's global shape.
    Tensor read(const std::string& name, const Shard& shard, DType dtype, Stream& stream);
    void load(const std::string& name, const Parameter& parameter, Stream& stream);

    std::vector<std::string> unread() const;
    /// Refuses an unread tensor whose letters alone spell one of `stems`: "w2" or "B_1", say. Its author
    /// meant it to take part, so a result without it would be wrong. `expected` says which names are read.
    void refuse_strays(const std::set<std::string_view>& stems, std::string_view expected) const;

private:
    std::string path_;
    SafetensorsReader file_;
    std::set<std::string> read_;
};

}  // namespace weft::tools
