#include <numeric>

#include <weft/copy.hpp>
#include <weft/error.hpp>
#include <weft/safetensors.hpp>

#include "files/blocks.hpp"
#include "support/catch.hpp"
#include "support/environment.hpp"
#include "support/file_size_limit.hpp"
#include "support/scratch_folder.hpp"

namespace weft::test {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;
using Tensors = std::vector<NamedTensor>;

// 0, 1, 2 and so on, in row-major order.
Tensor counting(const Shape& shape, DType dtype, Stream& stream) {
    std::vector<std::int32_t> values(static_cast<std::size_t>(shape.element_count()));
    std::iota(values.begin(), values.end(), 0);
    Tensor tensor(shape, dtype, stream);
    copy_from_host(host_view(values.data(), shape), tensor, stream);
    return tensor;
}

// Reads a shard into memory whose last two axes are swapped, and compares it with that slice of `whole`.
bool reads_shard(const SafetensorsReader& reader, const TensorView& whole, const Shard& shard, DType dtype,
                 Stream& stream) {
    const Tensor storage(shard.transposed().local_shape(), dtype, stream);
    reader.read("t", storage.transposed(), stream, {.shard = shard});
    TensorView expected = whole;
    for (int axis = 0; axis < whole.axes(); ++axis) {
        expected = expected.slice(axis, shard.ranges[static_cast<std::size_t>(axis)]);
    }
    return to_vector<float>(storage.transposed(), stream) == to_vector<float>(expected, stream);
}

TEST_CASE("safetensors: the writer's bytes follow the format", "[safetensors]") {
    Stream stream = device().make_stream();
    const ScratchFolder folder;
    const Tensor bytes = counting({2, 2}, DType::u8, stream);
    const Tensor words = counting({2}, DType::i32, stream);
    write_safetensors(Tensors{{"a\"", bytes.transposed()}, {"b", words}}, folder / "f", stream,
                      {.metadata = {{"k", "v\n"}}});

    std::string header =
        R"({"__metadata__":{"k":"v\n"},"b":{"dtype":"I32","shape":[2],"data_offsets":[0,8]},)"
        R"("a\"":{"dtype":"U8","shape":[2,2],"data_offsets":[8,12]}})";
    header.resize(144, ' ');
    CHECK(folder.read("f") ==
          std::string("\x90\0\0\0\0\0\0\0", 8) + header + std::string("\0\0\0\0\1\0\0\0\0\2\1\3", 12));
}

TEST_CASE("safetensors: every type and shape comes back", "[safetensors]") {
    Stream stream = device().make_stream();
    const ScratchFolder folder;
    for (const DType dtype :
         {DType::f32, DType::f16, DType::bf16, DType::f64, DType::i8, DType::u8, DType::i32, DType::i64}) {
        for (const Shape& shape : {Shape{}, Shape{3, 0}, Shape{2, 3, 5}}) {
            CAPTURE(to_string(dtype), to_string(shape));
            const Tensor written = counting(shape, dtype, stream);
            write_safetensors(Tensors{{"t", written}}, folder / "f", stream);
            const SafetensorsReader reader(folder / "f");
            const Tensor read(reader.shape("t"), reader.dtype("t"), stream);
            reader.read("t", read, stream);
            CHECK(to_string(read) == to_string(written));
            CHECK(to_vector<double>(read, stream) == to_vector<double>(written, stream));
        }
    }
}

TEST_CASE("safetensors: any shard is read, into another type and layout", "[safetensors]") {
    Stream stream = device().make_stream();
    const ScratchFolder folder;
    const Tensor whole = counting({4, 4, 4}, DType::f16, stream);
    write_safetensors(Tensors{{"t", whole}}, folder / "f", stream);
    const SafetensorsReader reader(folder / "f");

    const std::vector<Range> ranges{{0, 4}, {1, 3}, {3, 4}, {2, 2}};
    for (std::size_t index = 0; index < 64; ++index) {
        const Shard shard{whole.shape(), {ranges[index % 4], ranges[index / 4 % 4], ranges[index / 16]}};
        CAPTURE(index);
        CHECK(reads_shard(reader, whole, shard, DType::bf16, stream));
    }
}

TEST_CASE("safetensors: a tensor larger than the staging buffer", "[safetensors]") {
    WEFT_SKIP_UNLESS(world().size() == 1, "one rank shows it all");
    Stream stream = device().make_stream();
    const ScratchFolder folder;
    const std::int64_t rows =
        (detail::max_block_bytes / 8 / 1000) + 50;  // So each [rows, 1024] is cut up too.
    const Tensor whole = counting({2, rows, 1024}, DType::f64, stream);
    write_safetensors(Tensors{{"t", whole}}, folder / "f", stream);
    CHECK(reads_shard(SafetensorsReader(folder / "f"), whole,
                      {whole.shape(), {{0, 2}, {3, rows}, {20, 1020}}}, DType::f32, stream));
}

TEST_CASE("safetensors: a read that does not fit is refused", "[safetensors]") {
    Stream stream = device().make_stream();
    const ScratchFolder folder;
    const Tensor integers = counting({2, 3}, DType::i8, stream);
    const Tensor reals = counting({2, 3}, DType::f32, stream);
    write_safetensors(Tensors{{"t", integers}}, folder / "f", stream);
    const SafetensorsReader reader(folder / "f");

    CHECK_THROWS_NAMING(reader.read("t", reals, stream), FileError, "i8", "f32");
    CHECK_THROWS_NAMING(reader.read("t", integers.transposed(), stream), FileError, "[2, 3]", "[3, 2]");
    CHECK_THROWS_NAMING(reader.read("t", integers, stream, {.shard = Shard::along({2, 3}, 0, {0, 1})}),
                        InvalidArgument, "destination", "[1, 3]");
    CHECK_THROWS_NAMING(reader.read("t", {}, stream), InvalidArgument, "destination");
}

TEST_CASE("safetensors: a failed write leaves the old file and no other", "[safetensors]") {
    Stream stream = device().make_stream();
    const ScratchFolder folder;
    const fs::path path = folder.write("f", "old");
    const Tensor tensor = counting({1024}, DType::f32, stream);
    const auto write = [&](const Tensors& tensors, const fs::path& to) {
        write_safetensors(tensors, to, stream);
    };

    CHECK_THROWS_NAMING(write({{"t", tensor}, {"t", tensor}}, path), InvalidArgument, "two tensors");
    CHECK_THROWS_NAMING(write({{"__metadata__", tensor}}, path), InvalidArgument, "reserves");
    CHECK_THROWS_NAMING(write({{"\xff", tensor}}, path), InvalidArgument, "UTF-8");
    CHECK_THROWS_NAMING(write({{"absent", {}}}, path), InvalidArgument, "absent");
    CHECK_THROWS_NAMING(write({{"t", tensor}}, folder / "no/f"), FileError, "No such file");
    CHECK_THROWS_NAMING(write({{"t", tensor}}, folder.path()), FileError, "not a regular file");
    const auto write_to_full_disk = [&] {
        const FileSizeLimit limit(1000);
        write({{"t", tensor}}, path);
    };
    CHECK_THROWS_NAMING(write_to_full_disk(), FileError, "too large");

    CHECK(folder.read("f") == "old");
    CHECK(folder.names() == Names{"f"});
}

TEST_CASE("safetensors: a write follows a link and keeps permissions", "[safetensors]") {
    Stream stream = device().make_stream();
    const ScratchFolder folder;
    const fs::perms owner_only = fs::perms::owner_read | fs::perms::owner_write;
    fs::permissions(folder.write("f", "old"), owner_only);
    fs::create_symlink("f", folder / "link");

    write_safetensors({}, folder / "link", stream);
    CHECK(SafetensorsReader(folder / "f").names().empty());
    CHECK(fs::is_symlink(folder / "link"));
    CHECK(fs::status(folder / "f").permissions() == owner_only);
    CHECK(folder.names() == Names{"f", "link"});
}

TEST_CASE("safetensors: a write follows a link to a file that is not there yet", "[safetensors]") {
    Stream stream = device().make_stream();
    const ScratchFolder folder;
    fs::create_directory(folder / "disk");
    fs::create_symlink("disk/latest", folder / "link");
    fs::create_symlink("step-1", folder / "disk/latest");
    write_safetensors({}, folder / "link", stream);
    CHECK(fs::is_symlink(folder / "link"));
    CHECK(fs::is_regular_file(folder / "disk/step-1"));

    fs::create_symlink("loop", folder / "loop");
    CHECK_THROWS_NAMING(write_safetensors({}, folder / "loop", stream), FileError, "form a loop");
    CHECK(fs::is_symlink(folder / "loop"));
}

}  // namespace
}  // namespace weft::test
