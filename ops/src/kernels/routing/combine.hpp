#pragma once

// Between tokens and the experts' sorted rows.

#include "kernels/routing/choice.hpp"
#include "kernels/support/row_piece.hpp"

namespace weft::detail {

/// Copies each token to its sorted rows. An item is one piece of a token, which is read once, and only if
/// this rank has a row for it.
struct SpreadRows {
    static constexpr int lanes = 1;

    WEFT_HOST_DEVICE std::int64_t count() const { return tokens.size() * ceil_div(width, piece_size); }

    WEFT_HOST_DEVICE void operator()(std::int64_t item) const {
        const std::int64_t pieces = ceil_div(width, piece_size);
        const auto at =
            PiecePosition::within(width, tokens.begin + item / pieces, item % pieces * piece_size);
        std::int64_t slot = 0;
        while (slot < top_k && rows[at.row][slot] < 0) {
            ++slot;
        }
        const Piece values = slot < top_k ? load_piece(matrix, at) : Piece{};
        for (; slot < top_k; ++slot) {
            if (const std::int32_t row = rows[at.row][slot]; row >= 0) {
                store_piece(sorted, at.in_row(row), values);
            }
        }
    }

    Range tokens{};
    std::int64_t width = 0;
    std::int64_t top_k = 0;
    Slots rows{};
    MatrixRef matrix{};  ///< [all tokens, width]
    MatrixRef sorted{};  ///< Output [sorted rows, width]
};

/// Sums each token's rows in the order of its slots, then the other terms, in fp32. An item is one piece.
/// Absent matrices are skipped, and absent weights are 1.
struct CombineRows {
    static constexpr int lanes = 1;

    WEFT_HOST_DEVICE std::int64_t count() const { return tokens.size() * ceil_div(width, piece_size); }

    WEFT_HOST_DEVICE PiecePosition position(std::int64_t item) const {
        const std::int64_t pieces = ceil_div(width, piece_size);
        return PiecePosition::within(width, tokens.begin + item / pieces, item % pieces * piece_size);
    }
    WEFT_HOST_DEVICE bool is_in_block(std::int64_t token) const {
        return token >= block.begin && token < block.end;
    }
    static WEFT_HOST_DEVICE float weight(const MatrixRef& matrix, std::int64_t token, std::int64_t slot) {
        return matrix ? *matrix.address<float>(token, slot) : 1.0F;
    }

    WEFT_HOST_DEVICE void operator()(std::int64_t item) const {
        const PiecePosition at = position(item);
        const std::int64_t token = at.row;
        Piece sum{};
        for (std::int64_t slot = 0; slot < top_k; ++slot) {
            if (const std::int32_t row = rows[token][slot]; row >= 0) {
                add_piece(sum, routed, at.in_row(row), weight(weights, token, slot));
            }
        }
        add_piece(sum, shared, at, weight(shared_weights, token, 0));
        if (is_in_block(token)) {
            add_piece(sum, of_block, at.in_row(token - block.begin));
        }
        add_piece(sum, residual, at);
        store_piece(sums, at, sum);
    }

    Range tokens{};
    std::int64_t width = 0;
    std::int64_t top_k = 0;
    Slots rows{};
    MatrixRef routed{};   ///< [sorted rows, width]
    MatrixRef weights{};  ///< f32, like the shared ones.
    MatrixRef shared{};   ///< [all tokens, width], like the residual and the sums.
    MatrixRef shared_weights{};
    Range block{};
    MatrixRef of_block{};  ///< A term for the tokens of `block` alone.
    MatrixRef residual{};  ///< May be the sums themselves.
    MatrixRef sums{};
};

/// This rank's partial sum of the gradient of each slot's weight: dy times its expert's output. A grouped
/// product has left that in parts, but for the bias. An item is a slot.
struct WeightGradients {
    static constexpr int lanes = 1;

    WEFT_HOST_DEVICE std::int64_t count() const { return tokens * top_k; }

    WEFT_HOST_DEVICE std::int64_t row_of(std::int64_t item) const {
        return rows.data == nullptr ? item : rows[item / top_k][item % top_k];
    }
    WEFT_HOST_DEVICE float& gradient_of(std::int64_t item) const {
        return *gradients.address<float>(item / top_k, item % top_k);
    }

    WEFT_HOST_DEVICE void operator()(std::int64_t item) const {
        const std::int64_t row = row_of(item);
        float sum = 0;
        for (std::int64_t part = 0; row >= 0 && part < part_count; ++part) {
            sum += *parts.address<float>(row, part);
        }
        gradient_of(item) = sum;
    }

    std::int64_t tokens = 0;
    std::int64_t top_k = 1;
    Slots rows{};  ///< Null for a shared expert, whose rows are the tokens.
    MatrixRef parts{};
    std::int64_t part_count = 0;
    MatrixRef gradients{};  ///< f32 [tokens, top_k]
};

/// Adds dy times the expert's bias to those gradients. An item is a slot, and there are none without a bias.
struct AddBiasTerms {
    static constexpr int lanes = Warp::size;

    WEFT_HOST_DEVICE std::int64_t count() const { return bias ? slots.count() : 0; }

    WEFT_HOST_DEVICE void operator()(std::int64_t item) const {
        if (slots.row_of(item) < 0) {
            return;
        }
        const std::int64_t token = item / slots.top_k;
        const std::int64_t expert =
            slots.rows.data == nullptr ? 0 : ids[token][item % slots.top_k] - first_expert;
        const float term = Warp::sum(static_cast<int>(ceil_div(width, piece_size)), [&](int piece) {
            const auto at = PiecePosition::within(width, token, std::int64_t{piece} * piece_size);
            const Piece first = load_piece(dy, at);
            const Piece second = load_piece(bias, at.in_row(expert));
            float sum = 0;
            for (int i = 0; i < piece_size; ++i) {
                sum += first[i] * second[i];
            }
            return sum;
        });
        if (Warp::owns(0)) {
            slots.gradient_of(item) += term;
        }
    }

    WeightGradients slots{};
    Slots ids{};
    std::int64_t first_expert = 0;
    MatrixRef dy{};
    MatrixRef bias{};  ///< [this rank's experts, width]
    std::int64_t width = 0;
};

}  // namespace weft::detail
