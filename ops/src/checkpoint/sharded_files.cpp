// Rank 0 writes the file block by block, and for each block every rank sends it what it holds of it.

#include <optional>

#include <weft/copy.hpp>
#include <weft/objects.hpp>
#include <weft/sharded_files.hpp>

#include "checkpoint/parts.hpp"
#include "cpu/host_kernels.hpp"
#include "files/atomic_file.hpp"
#include "files/blocks.hpp"

namespace weft {
namespace detail {
namespace {

constexpr int writer_rank = 0;

/// Holds back what one rank's own work throws, so that the ranks stay in step until all can throw it.
class SharedOutcome {
public:
    SharedOutcome(const Group& group, const Check& check) : group_(group), check_(check) {}

    /// Runs `work`, which does not communicate, unless this rank has already failed.
    void attempt(const std::function<void()>& work) {
        try {
            if (failure_.empty()) {
                work();
            }
        } catch (const InvalidArgument& error) {
            hold(Kind::argument, error);
        } catch (const FileError& error) {
            hold(Kind::file, error);
        } catch (const OutOfMemory& error) {
            hold(Kind::memory, error);
        } catch (const std::exception& error) {
            hold(Kind::other, error);
        }
    }

    /// Collective. Throws the failure of the lowest rank that has one.
    void agree() const {
        const std::vector<std::string> failures = all_gather_bytes(group_, failure_);
        for (std::size_t rank = 0; rank < failures.size(); ++rank) {
            if (!failures[rank].empty()) {
                raise(static_cast<Kind>(failures[rank].front()),
                      check_.message(fmt::format("rank {} failed: {}", rank, failures[rank].substr(1))));
            }
        }
    }

private:
    enum class Kind : char { argument, file, memory, other };

    void hold(Kind kind, const std::exception& error) {
        failure_ = static_cast<char>(kind) + std::string(error.what());
    }

    [[noreturn]] static void raise(Kind kind, const std::string& message) {
        switch (kind) {
            case Kind::argument:
                throw InvalidArgument(message);
            case Kind::file:
                throw FileError(message);
            case Kind::memory:
                throw OutOfMemory(message);
            case Kind::other:
                break;
        }
        throw Error(message);
    }

    const Group& group_;
    Check check_;
    std::string failure_;  // Empty, or a Kind and then the message.
};

void check_tensor(const Check& check, const ShardedTensor& given) {
    check.input(given.name, given.tensor);
    check.that(std::ssize(given.shard.ranges) == given.shard.global_shape.axes(),
               "the shard of '{}' has {} ranges for the shape {}", given.name, given.shard.ranges.size(),
               given.shard.global_shape);
    check.shape(given.name, given.tensor, given.shard.local_shape());
}

TensorView host_bytes_as(const char* bytes, DType dtype, const Shard& shard) {
    return {bytes, dtype, shard.local_shape(), Location{}};
}

std::size_t byte_count(DType dtype, const Shard& shard) {
    return static_cast<std::size_t>(shard.local_shape().element_count() * size_of(dtype));
}

/// What `rank` holds of a block, part after part.
std::string pack_block(const JoinedTensor& tensor, const Shard& block, int rank,
                       std::span<const ShardedTensor> own, Stream& stream) {
    const DType dtype = tensor.entry.dtype;
    std::string bytes;
    for (const Part& part : tensor.parts) {
        const Shard piece = intersection(part.shard, block);
        if (part.rank == rank && byte_count(dtype, piece) > 0) {
            const std::size_t offset = bytes.size();
            bytes.resize(offset + byte_count(dtype, piece));
            copy_to_host(slice_of(own[part.index].tensor, part.shard, piece),
                         host_bytes_as(&bytes[offset], dtype, piece), stream);
        }
    }
    return bytes;
}

/// A block's row-major bytes, from each rank's pack_block().
std::vector<char> join_block(const JoinedTensor& tensor, const Shard& block,
                             const std::vector<std::string>& packed) {
    const DType dtype = tensor.entry.dtype;
    std::vector<char> bytes(byte_count(dtype, block));
    const TensorView whole = host_bytes_as(bytes.data(), dtype, block);
    std::vector<std::size_t> offsets(packed.size());
    for (const Part& part : tensor.parts) {
        const Shard piece = intersection(part.shard, block);
        if (byte_count(dtype, piece) > 0) {
            host_copy(host_bytes_as(&packed[part.rank][offsets[part.rank]], dtype, piece),
                      slice_of(whole, block, piece));
            offsets[part.rank] += byte_count(dtype, piece);
        }
    }
    return bytes;
}

}  // namespace
}  // namespace detail

void save_sharded(const Group& group, std::span<const ShardedTensor> tensors,
                  const std::filesystem::path& path, Stream& stream, const WriteOptions& options) {
    using namespace detail;
    const Check check("save_sharded", stream.device());
    SharedOutcome outcome(group, check);
    outcome.attempt([&] {
        for (const ShardedTensor& tensor : tensors) {
            check_tensor(check, tensor);
        }
        stream.synchronize();  // A failure of queued work must keep the file from appearing.
    });
    outcome.agree();
    const JoinedTensors joined = join_parts(all_gather_bytes(group, describe_parts(tensors)), check);

    const bool writes = group.rank() == writer_rank;
    std::vector<TensorEntry> entries;
    for (const auto& named : joined) {
        entries.push_back(named.second.entry);
    }
    std::optional<AtomicFile> file;
    outcome.attempt([&] {
        const std::string header = lay_out_file(entries, writes ? options.metadata : Metadata(), check);
        if (writes) {
            file.emplace(path).append(std::as_bytes(std::span(header)));
        }
    });
    outcome.agree();

    for (const TensorEntry& entry : entries) {
        const JoinedTensor& tensor = joined.at(entry.name);
        for_each_block(Shard::whole(entry.shape), entry.dtype, [&](const Shard& block) {
            std::string own;
            outcome.attempt([&] { own = pack_block(tensor, block, group.rank(), tensors, stream); });
            outcome.agree();
            const std::vector<std::string> packed = gather_bytes(group, own, writer_rank);
            if (writes) {
                outcome.attempt([&] {
                    const std::vector<char> bytes = join_block(tensor, block, packed);
                    file->append(std::as_bytes(std::span(bytes)));
                });
            }
        });
    }
    if (writes) {
        outcome.attempt([&] { file->commit(); });
    }
    outcome.agree();
}

void load_sharded(std::span<const ShardedTensor> tensors, const SafetensorsReader& file, Stream& stream) {
    const detail::Check check("load_sharded", stream.device());
    for (const ShardedTensor& given : tensors) {
        detail::check_tensor(check, given);
        check.output(given.name, given.tensor);
        const Shape stored = file.shape(given.name);
        check.that<FileError>(stored == given.shard.global_shape,
                              "tensor '{}' has shape {}, but {} is needed", given.name, stored,
                              given.shard.global_shape);
    }
    for (const auto& [name, tensor, shard] : tensors) {
        file.read(name, tensor, stream, {.shard = shard});
    }
}

}  // namespace weft
