#include "norm_parts.hpp"

#include "layers/norm/calls.hpp"
#include "pipeline/pipelines.hpp"

namespace weft::detail {
namespace {

Tokens replicated_tokens(const Group& group, const TensorView& x) {
    return Tokens::of_whole(Check("norm", group.device()), group, {Spread::replicated}, "x", x);
}

}  // namespace

void bare_all_reduce(const Group& group, const TensorView& partial, const TensorView& sum, Overlap overlap,
                     Stream& stream) {
    reduce_partial(replicated_tokens(group, partial), {.y = sum, .partial = partial}, overlap, stream);
}

Saved saved_by_norm(const Group& group, const TensorView& x) {
    return save(norm_kind, replicated_tokens(group, x), x, {}, SavedNorm{.dtype = x.dtype()});
}

}  // namespace weft::detail
