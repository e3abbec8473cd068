#include "ops/periodic.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include <mpi.h>

#include <weft/copy.hpp>

#include "support/environment.hpp"

namespace weft::test {
namespace {

/// [1, period]: how often each index of the cell occurs.
Matrix repeats(const Axis& axis) {
    Matrix counts(1, axis.period);
    for (std::int64_t index = 0; index < axis.size; ++index) {
        counts(0, index % axis.period) += 1;
    }
    return counts;
}

/// Evenly spaced elements of a matrix view.
struct Lattice {
    Lattice(const TensorView& whole, bool through_last) {
        const TensorView matrix = whole.as_matrix();
        Shape shape = matrix.shape();
        Strides strides = matrix.strides();
        view = matrix;
        for (const int axis : {0, 1}) {
            // Odd, to meet every position within a tile.
            step[axis] = is_small(matrix) ? 1 : (matrix.size(axis) / 128) | 1;
            first[axis] = through_last ? (matrix.size(axis) - 1) % step[axis] : 0;
            view = view.slice(axis, {first[axis], matrix.size(axis)});
            shape[axis] = (view.size(axis) + step[axis] - 1) / step[axis];
            strides[axis] *= step[axis];
        }
        view = {view.data(), view.dtype(), shape, strides, view.location()};
    }

    std::array<std::int64_t, 2> first{};
    std::array<std::int64_t, 2> step{};
    TensorView view;
};

Matrix expand(const Matrix& cell, const Shape& shape, Origin origin,
              std::array<std::int64_t, 2> step = {1, 1}) {
    Matrix part(shape[0], shape[1]);
    for (std::int64_t row = 0; row < shape[0]; ++row) {
        for (std::int64_t column = 0; column < shape[1]; ++column) {
            part(row, column) = cell((origin.row + row * step[0]) % cell.height(),
                                     (origin.column + column * step[1]) % cell.width());
        }
    }
    return part;
}

/// Repeats the first `period` indices along the axis.
void repeat(const TensorView& matrix, int axis, std::int64_t period, Stream& stream) {
    for (std::int64_t done = period; done < matrix.size(axis); done *= 2) {
        const std::int64_t count = std::min(done, matrix.size(axis) - done);
        copy(matrix.slice(axis, {0, count}), matrix.slice(axis, {done, done + count}), stream);
    }
}

}  // namespace

Axis::Axis(std::int64_t length, std::int64_t limit)
    : size(length), period(length <= 2 * limit ? length : limit) {}

double Axis::gain() const {
    const Matrix counts = repeats(*this);
    return std::sqrt(matmul(counts, counts.transposed())(0, 0));
}

Matrix contract(const Matrix& a, const Matrix& b, const Axis& inner) {
    return matmul(multiplied(a, repeats(inner)), b);
}

Matrix sum_over(const Matrix& matrix, const Axis& rows) {
    return matmul(repeats(rows), matrix);
}

void assign_part(const TensorView& view, const Matrix& cell, Origin origin, Stream& stream) {
    if (view.element_count() == 0) {
        return;
    }
    const TensorView matrix = view.as_matrix();
    const TensorView top = matrix.rows({0, std::min(matrix.size(0), cell.height())});
    const TensorView corner = top.columns({0, std::min(matrix.size(1), cell.width())});
    assign(corner, expand(cell, corner.shape(), origin), stream);
    repeat(top, 1, cell.width(), stream);
    repeat(matrix, 0, cell.height(), stream);
}

bool is_small(const TensorView& view) {
    return view.element_count() <= 1 << 16;
}

Verdict matches_part(const TensorView& view, const Matrix& cell, Origin origin, const Tolerance& allowed,
                     Stream& stream) {
    if (view.element_count() == 0) {
        return {};
    }
    double squares = 0;
    for (const double value : cell.values()) {
        squares += value * value;
    }
    const Tolerance scaled = allowed.at_scale(std::sqrt(squares / static_cast<double>(cell.values().size())));
    const auto compare = [&](const Lattice& lattice) {
        const Origin first{origin.row + lattice.first[0], origin.column + lattice.first[1]};
        return matches(lattice.view, expand(cell, lattice.view.shape(), first, lattice.step), scaled, stream);
    };
    Verdict verdict = compare({view, false});
    return verdict && !is_small(view) ? compare({view, true}) : verdict;
}

Verdict same_on_ranks(const TensorView& view, std::int64_t key, Stream& stream) {
    const Matrix values = download(Lattice(view, false).view, stream);
    std::array<std::uint64_t, 2> mine{static_cast<std::uint64_t>(key), 0};
    for (const double value : values.values()) {
        mine[1] = mine[1] * 31 + std::hash<double>()(value);
    }
    std::vector<std::array<std::uint64_t, 2>> all(static_cast<std::size_t>(world().size()));
    MPI_Allgather(mine.data(), 2, MPI_UINT64_T, all.data(), 2, MPI_UINT64_T, MPI_COMM_WORLD);
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
        if (all[rank][0] == mine[0] && all[rank][1] != mine[1]) {
            return {"rank " + std::to_string(rank) + " holds other values"};
        }
    }
    return {};
}

Range share_of(std::int64_t total, int rank, int ranks, std::int64_t unit) {
    Range share;
    for (int turn = 0; turn <= rank; ++turn) {
        const std::int64_t units = total / unit / ranks + (turn < total / unit % ranks ? 1 : 0);
        share = {share.end, share.end + units * unit};
    }
    return share;
}

}  // namespace weft::test
