// A program that never starts MPI: every collective still writes its output.

#include <functional>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include <mpi.h>

#include <weft/context.hpp>
#include <weft/copy.hpp>
#include <weft/fill.hpp>
#include <weft/objects.hpp>
#include <weft/regions.hpp>
#include <weft/tensor_lists.hpp>

namespace {

int count_faults(const weft::Group& group) {
    weft::Stream stream = group.device().make_stream();
    const weft::Tensor x({2, 3}, weft::DType::f32, stream);
    const weft::Tensor y({2, 3}, weft::DType::f32, stream);
    const std::vector<weft::TensorView> list{y};
    const std::map<std::string, std::function<void()>> calls{
        {"all_gather", [&] { group.all_gather(x, y, stream, {.axis = 1}); }},
        {"gather", [&] { group.gather(x, y, 0, stream); }},
        {"scatter", [&] { group.scatter_async(x, y, 0, stream).wait(stream); }},
        {"all_to_all", [&] { group.all_to_all(x, y, stream); }},
        {"reduce_scatter", [&] { group.reduce_scatter_async(x, y, stream).wait(stream); }},
        {"all_reduce", [&] { group.all_reduce(x, y, stream, {.op = weft::ReduceOp::mean}); }},
        {"reduce", [&] { group.reduce(x, y, 0, stream); }},
        {"send_receive", [&] { group.send_receive(x, 0, y, 0, stream); }},
        {"all_gather_list", [&] { weft::all_gather_list(group, x, list, stream); }},
        {"all_gather_ragged",
         [&] { weft::copy(weft::all_gather_ragged(group, x, stream).front(), y, stream); }},
        {"region_forward", [&] { weft::region_forward(group, weft::Region::scatter, x, y, stream); }},
        {"region_backward", [&] { weft::region_backward(group, weft::Region::copy, x, y, stream); }}};

    int faults = 0;
    const auto expect = [&](bool holds, const std::string& name) {
        if (!holds) {
            std::cerr << name << " gave the wrong result\n";
            ++faults;
        }
    };
    weft::fill_uniform(x, 1, 2, stream);
    const std::vector<float> expected = weft::to_vector<float>(x, stream);
    for (const auto& [name, call] : calls) {
        weft::fill(y, 0, stream);
        call();
        expect(weft::to_vector<float>(y, stream) == expected, name);
    }
    group.barrier(stream);
    group.broadcast(x, 0, stream);
    weft::all_reduce_named(group, {{"x", x}}, stream);
    expect(weft::to_vector<float>(x, stream) == expected, "a call in place");
    expect(weft::gather_bytes(group, "one", 0) == std::vector<std::string>{"one"}, "gather_bytes");
    const std::uint64_t seed = weft::shared_seed(group);
    expect(weft::all_gather_objects(group, seed) == std::vector{seed}, "all_gather_objects");
    return faults;
}

}  // namespace

int main() try {
    const weft::Context context(weft::Bootstrap{});
    const int faults = count_faults(context.world()) + count_faults(weft::Group::alone(context.device()));
    int started = 0;
    MPI_Initialized(&started);
    if (started != 0) {
        std::cerr << "MPI was started\n";
    }
    return faults == 0 && started == 0 ? 0 : 1;
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
