#pragma once

// What a launch tells the persistent kernel for a GroupedProduct.

#include "gemm/sm90/grouped/operands.hpp"
#include "gemm/sm90/params.hpp"
#include "kernels/grouped/epilogue.hpp"

namespace weft::detail::sm90 {

/// The maps of `source` are of ByteStacks: a[0][term], and b[term][0] with the gate's in b[0][1]. Of its axes
/// only n has parts, and k counts the steps of one term. `order` has only `clusters`, and the most `items`
/// that the groups can make.
///
/// Along k, the stack of an operand has a matrix of 64 rows that starts at each of its rows. The box that
/// starts s rows before such a matrix is s rows of zeros and then its first 64 - s. A group's first step is
/// such a box, so that its last step ends with the group and takes nothing from the next.
struct GroupedParams : PersistentParams {
    WEFT_HOST_DEVICE const ExpertActivation& epilogue_activation() const { return expert_activation; }

    Groups groups{};
    int terms = 1;
    int column_tiles = 0;
    GatheredRows gathered{};  ///< Of a, unless `gathers_b`. Its stride fits 32 bits.

    // Along k.

    bool is_along_k = false;
    bool gathers_b = false;
    int m = 0;
    int group_row_step = 0;  ///< The groups' results count as one matrix, in which they lie this far apart.
    int heavy_rows = 0;      ///< Groups with more go first, lest their long tiles end the launch alone.

    // As in GroupedEpilogue.

    ExpertActivation expert_activation{};
    MatrixRef row_weights{};
    MatrixRef weight_gradient_parts{};
};

}  // namespace weft::detail::sm90
