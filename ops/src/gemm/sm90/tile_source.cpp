#include "gemm/sm90/tile_source.hpp"

#include "check.hpp"
#include "cuda/cuda_support.hpp"
#include "gemm/flagged_schedule.hpp"

namespace weft::detail::sm90 {

namespace {

/// Call it once for each function.
template <class Function>
Function* require_driver_function(const char* name, const Device& device) {
    void* const function = find_driver_function(name);
    Check("gemm", device).that<DeviceError>(function != nullptr, "the driver has no {}", name);
    return reinterpret_cast<Function*>(function);
}

/// The tile with its dense axis last.
TensorView as_rows(const TensorView& operand) {
    return is_k_major(operand) ? operand : operand.transposed();
}

constexpr std::int64_t largest_mapped_size = 1 << 28;  // Leaves room to count in 32 bits.
constexpr std::int64_t largest_mapped_stride = std::int64_t{1} << 38;

template <std::size_t Rank>
CUtensorMap encode_map(CUtensorMapDataType type, const void* data, const std::array<cuuint64_t, Rank>& sizes,
                       const std::array<cuuint64_t, Rank - 1>& strides,
                       const std::array<cuuint32_t, Rank>& box, CUtensorMapSwizzle swizzle,
                       const Device& device) {
    static auto* const encode =
        require_driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled", device);
    const std::array<cuuint32_t, 3> steps{1, 1, 1};
    CUtensorMap map{};
    const CUresult status = encode(&map, type, Rank, const_cast<void*>(data), sizes.data(), strides.data(),
                                   box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) {
        Check("gemm", device)
            .fail<DeviceError>("cuTensorMapEncodeTiled returned {} for sizes {} with strides of {} bytes",
                               static_cast<int>(status), fmt::join(sizes, ", "), fmt::join(strides, ", "));
    }
    return map;
}

bool has_gate(const GemmProblem& problem) {
    const auto* forward = problem.epilogue<ActivationEpilogue>();
    return forward != nullptr && is_gated(forward->activation);
}

}  // namespace

Axes::Axes(const GemmProblem& problem, int tile_rows, int box_columns)
    : Axes(has_gate(problem), tile_rows, box_columns) {
    if (problem.flagged != nullptr) {
        m.is_scheduled = true;
        for (const FlaggedSegment& segment : problem.flagged->segments) {
            if (segment.rows.empty()) {
                continue;
            }
            if (problem.flagged->sum && !segment.destination) {
                m.units = ceil_div(m.units, blocks_per_pair) * blocks_per_pair;
                summed_row_pairs =
                    static_cast<int>(ceil_div(segment.rows.size(), blocks_per_pair * block_rows));
            }
            m.add_part(segment.rows);
        }
    } else {
        for (std::size_t i = 0; i < problem.a.rows(); ++i) {
            m.add_part({0, problem.a(i, 0).size(0)});
        }
    }
    for (std::size_t j = 0; j < problem.b.columns(); ++j) {
        n.add_part({0, problem.b(0, j).size(1)});
    }
    for (std::size_t l = 0; l < problem.b.rows(); ++l) {
        k.add_part({0, problem.b(l, 0).size(0)});
    }
}

bool can_map(const TensorView& operand) {
    const TensorView rows = as_rows(operand);
    return rows.stride(1) == 1 && has_aligned_rows(rows) && rows.size(0) <= largest_mapped_size &&
           rows.size(1) <= largest_mapped_size &&
           (rows.size(0) == 1 || (rows.stride(0) >= rows.size(1) && rows.stride(0) <= largest_mapped_stride));
}

CUtensorMap make_map(const TensorView& operand, int box_rows, const Device& device) {
    const TensorView rows = as_rows(operand);
    // The stride of a single row is never used, but must still be aligned.
    const std::int64_t stride = rows.size(0) == 1 ? ceil_div(rows.size(1), 8) * 8 : rows.stride(0);
    const std::array sizes{static_cast<cuuint64_t>(rows.size(1)), static_cast<cuuint64_t>(rows.size(0))};
    const auto stride_bytes = static_cast<cuuint64_t>(stride * size_of(rows.dtype()));
    const CUtensorMapDataType type =
        rows.dtype() == DType::bf16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    return encode_map<2>(type, rows.data(), sizes, {stride_bytes},
                         {box_size, static_cast<cuuint32_t>(box_rows)}, CU_TENSOR_MAP_SWIZZLE_128B, device);
}

bool ByteStack::can_be_mapped() const {
    const auto suits = [](std::int64_t size, std::int64_t stride) {
        return size > 0 && size <= largest_mapped_size &&
               (size == 1 || (stride > 0 && stride % 16 == 0 && stride <= largest_mapped_stride));
    };
    return reinterpret_cast<std::uintptr_t>(data) % 16 == 0 && suits(row_bytes, 16) &&
           suits(rows, row_stride) && suits(matrices, matrix_stride);
}

CUtensorMap make_map(const ByteStack& stack, int box_width, int box_rows, const Device& device) {
    // The stride of an axis of size 1 is never used, but must still be aligned.
    const auto stride = [&](std::int64_t size, std::int64_t bytes) {
        return static_cast<cuuint64_t>(size == 1 ? ceil_div(stack.row_bytes, 16) * 16 : bytes);
    };
    return encode_map<3>(CU_TENSOR_MAP_DATA_TYPE_UINT8, stack.data,
                         {static_cast<cuuint64_t>(stack.row_bytes), static_cast<cuuint64_t>(stack.rows),
                          static_cast<cuuint64_t>(stack.matrices)},
                         {stride(stack.rows, stack.row_stride), stride(stack.matrices, stack.matrix_stride)},
                         {static_cast<cuuint32_t>(box_width), static_cast<cuuint32_t>(box_rows), 1},
                         box_width == box_row_bytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                         device);
}

void retarget_map(CUtensorMap& map, const TensorView& operand, const Device& device) {
    static auto* const replace =
        require_driver_function<decltype(cuTensorMapReplaceAddress)>("cuTensorMapReplaceAddress", device);
    if (const CUresult status = replace(&map, operand.data()); status != CUDA_SUCCESS) {
        Check("gemm", device)
            .fail<DeviceError>("cuTensorMapReplaceAddress returned {} for {}", static_cast<int>(status),
                               operand);
    }
}

OutputRow make_output_row(const GemmProblem& problem, std::size_t row) {
    OutputRow tiles{};
    for (std::size_t column = 0; column < problem.d.columns(); ++column) {
        tiles[column].d = MatrixRef(problem.d(row, column).values);
        if (const auto* linear = problem.epilogue<LinearEpilogue>(row, column)) {
            tiles[column].bias = MatrixRef(linear->bias);
            tiles[column].residual = MatrixRef(linear->residual);
        }
    }
    if (const auto* forward = problem.epilogue<ActivationEpilogue>()) {
        tiles[0].bias = MatrixRef(forward->bias);
        tiles[1].bias = MatrixRef(forward->gate_bias);
    }
    return tiles;
}

}  // namespace weft::detail::sm90
