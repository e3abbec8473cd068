#include "support/catch.hpp"

#if __has_include(<dlpack/dlpack.h>)

#include <weft/copy.hpp>
#include <weft/dlpack_interop.hpp>
#include <weft/fill.hpp>

#include "support/environment.hpp"

namespace weft::test {
namespace {

TEST_CASE("A DLPack tensor is viewed in place", "[embedding][dlpack]") {
    float values[] = {0, 1, 2, 3, 4, 5, 6};
    std::int64_t shape[] = {2, 1, 3};
    std::int64_t strides[] = {1, -9, 2};
    DLTensor tensor{values, {kDLCPU, 0}, 3, {kDLFloat, 32, 1}, shape, nullptr, sizeof(float)};
    Stream stream = Device::cpu().make_stream();
    CHECK(from_dlpack(tensor).data() == &values[1]);
    CHECK(to_vector<float>(from_dlpack(tensor), stream) == std::vector<float>{1, 2, 3, 4, 5, 6});
    tensor.strides = strides;
    CHECK(to_vector<float>(from_dlpack(tensor), stream) == std::vector<float>{1, 3, 5, 2, 4, 6});
    tensor.device = {kDLCUDA, 3};
    CHECK(from_dlpack(tensor).location() == Location{DeviceKind::cuda, 3});

    strides[0] = -1;
    CHECK_THROWS_NAMING(from_dlpack(tensor), InvalidArgument, "negative");
    tensor.strides = nullptr;
    tensor.dtype.lanes = 4;
    CHECK_THROWS_NAMING(from_dlpack(tensor), InvalidArgument, "4 lanes");
    tensor.dtype.lanes = 1;
    tensor.device.device_type = kDLROCM;
    CHECK_THROWS_NAMING(from_dlpack(tensor), InvalidArgument, "device type 10");
    tensor.ndim = 9;
    CHECK_THROWS_NAMING(from_dlpack(tensor), InvalidArgument, "9 axes");
}

TEST_CASE("A view is lent through DLPack, and a Tensor is given away", "[embedding][dlpack]") {
    Stream stream = device().make_stream();
    const auto [dtype, code, bits] = GENERATE(table<DType, int, int>({{DType::f32, kDLFloat, 32},
                                                                      {DType::f16, kDLFloat, 16},
                                                                      {DType::bf16, kDLBfloat, 16},
                                                                      {DType::u8, kDLUInt, 8},
                                                                      {DType::i64, kDLInt, 64}}));
    Tensor tensor({2, 3}, dtype, stream);
    fill(tensor, 5, stream);
    const std::int64_t with_tensor = device().memory_usage().in_use;

    DLManagedTensor* lent = to_dlpack(tensor.transposed());
    CHECK(lent->dl_tensor.dtype.code == code);
    CHECK(lent->dl_tensor.dtype.bits == bits);
    const TensorView view = from_dlpack(lent->dl_tensor);
    CHECK(to_string(view) == to_string(tensor.transposed()));
    CHECK(view.data() == tensor.data());
    CHECK(view.strides() == Strides{1, 3});
    lent->deleter(lent);

    DLManagedTensor* given = to_dlpack(std::move(tensor));
    tensor = {};
    CHECK(device().memory_usage().in_use == with_tensor);
    CHECK(to_vector<float>(from_dlpack(given->dl_tensor), stream) == std::vector<float>(6, 5));
    given->deleter(given);
    CHECK(device().memory_usage().in_use == with_tensor - view.bytes());
    CHECK_THROWS_NAMING(to_dlpack(tensor), InvalidArgument, "absent");
}

}  // namespace
}  // namespace weft::test

#else

TEST_CASE("DLPack", "[embedding][dlpack]") {
    WEFT_SKIP("needs <dlpack/dlpack.h>");
}

#endif
