#include "comm/fixtures.hpp"

#include <weft/copy.hpp>

#include "group_state.hpp"

namespace weft::test {

std::vector<Device> transport_devices() {
    return on_gpu() ? std::vector{device(), context().host_device()} : std::vector{device()};
}

Values pattern(int rank, std::int64_t count) {
    Values values(count);
    for (std::int64_t i = 0; i < count; ++i) {
        values[i] = static_cast<double>((i * 5 + i / 14 + (i % 3 + 1) * rank) % 14);
    }
    return values;
}

Values summed_pattern(int ranks, std::int64_t count) {
    Values total(count);
    for (int rank = 0; rank < ranks; ++rank) {
        const Values term = pattern(rank, count);
        for (std::int64_t i = 0; i < count; ++i) {
            total[i] += term[i];
        }
    }
    return total;
}

Values rows_of(const Values& matrix, Range rows, std::int64_t width) {
    return {matrix.begin() + rows.begin * width, matrix.begin() + rows.end * width};
}

void write(const TensorView& destination, const Values& values, Stream& stream) {
    copy_from_host(host_view(values.data(), destination.shape()), destination, stream);
}

Values read(const TensorView& source, Stream& stream) {
    return to_vector<double>(source, stream);
}

Tensor tensor_of(const Values& values, DType dtype, Stream& stream) {
    Tensor tensor({std::ssize(values)}, dtype, stream);
    write(tensor, values, stream);
    return tensor;
}

double sum_over(const Group& group, double value, Stream& stream) {
    const Tensor total = tensor_of({value}, DType::f64, stream);
    group.all_reduce(total, total, stream);
    return read(total, stream).front();
}

int count_ranks_where(bool condition) {
    Stream stream = context().host_device().make_stream();
    return static_cast<int>(sum_over(world(), condition ? 1 : 0, stream));
}

void barrier() {
    count_ranks_where(true);
}

std::uint64_t count_calls(const Group& group) {
    return group.state().call_count();
}

ContextOptions spare_options(DeviceKind kind) {
    return {.device = kind, .share_gpus = true, .timeout = world().state().roster()->job->timeout()};
}

Context spare_context(DeviceKind kind) {
    return Context(spare_options(kind));
}

Bootstrap bootstrap_over_world() {
    return {world().rank(), world().size(), [](std::span<const std::byte> mine, std::span<std::byte> all) {
                Stream stream = context().host_device().make_stream();
                world().all_gather({mine.data(), DType::u8, {std::ssize(mine)}, {}},
                                   {all.data(), DType::u8, {std::ssize(all)}, {}}, stream);
                stream.synchronize();
            }};
}

void set_timeout(const Context& context, std::chrono::milliseconds timeout) {
    context.world().state().roster()->job->set_timeout(timeout);
}

void check_times_out_without_last_rank(const char* operation, const std::function<void()>& call) {
    std::string message;
    bool timed_out = false;
    barrier();
    if (world().rank() != world().size() - 1) {
        try {
            call();
        } catch (const CommError& error) {
            message = error.what();
            timed_out = dynamic_cast<const Timeout*>(&error) != nullptr;
        }
        CHECK_FALSE(message.empty());
    }
    if (timed_out) {
        CHECK(missing_words(message, {operation, "did not finish"}) == "");
    }
    INFO(message);
    CHECK(count_ranks_where(timed_out) >= (on_gpu() ? 1 : world().size() - 1));
}

}  // namespace weft::test
