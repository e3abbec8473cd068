// The collectives, for every transport: validation, the cases that need no other rank, and staging.

#include <utility>

#include <weft/copy.hpp>
#include <weft/group.hpp>

#include "group_state.hpp"
#include "staging.hpp"

namespace weft {
namespace {

using detail::Check;
using detail::Staged;
using Call = detail::GroupState::Call;

void check_rank(const Call& call, std::string_view name, int rank) {
    call.check().that(rank >= 0 && rank < call.size(), "`{}` is {}, but the group has ranks 0 to {}", name,
                      rank, call.size() - 1);
}

void check_op(const Check& check, ReduceOp op) {
    check.that(op <= ReduceOp::product, "{} is not a ReduceOp", static_cast<int>(op));
}

/// Checks that `part` is shaped like this rank's rows of `whole`, and returns the rows of all ranks.
Partition check_rows(const Call& call, const TensorView& part, const TensorView& whole,
                     const std::optional<Partition>& requested) {
    const Check& check = call.check();
    check.that(whole.axes() > 0, "whole is {}, which has no axis to split", whole);
    Partition rows = requested ? *requested : Partition::balanced(whole.size(0), call.size());
    check.that(rows.parts() == call.size(), "the partition has {} parts, but the group has {} ranks",
               rows.parts(), call.size());
    check.that(rows.total() == whole.size(0), "the partition covers {} rows, but whole is {}", rows.total(),
               whole);
    const TensorView own_rows = whole.rows(rows.range(call.rank()));
    check.dtype("part", part, whole.dtype());
    check.shape("part", part, own_rows.shape());
    if (!detail::same_view(part, own_rows)) {
        check.apart("part", part, "whole", whole);
    }
    return rows;
}

void queue_all_gather(Call& call, const TensorView& part, const TensorView& whole,
                      const GatherOptions& options) {
    call.check().input("part", part);
    call.check().output("whole", whole);
    const Partition rows = check_rows(call, part, whole, options.partition);
    if (whole.element_count() == 0) {
        return;
    }
    Stream& stream = call.fork();
    if (call.size() == 1) {
        return copy(part, whole, stream);
    }
    const Staged source(part, stream);
    const Staged result(whole, stream);
    call.transport().all_gather(source.load(), result.view(), rows, stream, call.operation());
    result.store();
}

void queue_reduce_scatter(Call& call, const TensorView& whole, const TensorView& part,
                          const ReduceScatterOptions& options) {
    call.check().input("whole", whole);
    call.check().output("part", part);
    check_op(call.check(), options.op);
    const Partition rows = check_rows(call, part, whole, options.partition);
    if (whole.element_count() == 0) {
        return;
    }
    Stream& stream = call.fork();
    if (call.size() == 1) {
        return copy(whole, part, stream);
    }
    const DType dtype = call.transport().reduction_type(whole.dtype(), options.op);
    const Staged source(whole, dtype, stream);
    const Staged result(part, dtype, stream);
    call.transport().reduce_scatter(source.load(), result.view(), rows, options.op, stream, call.operation());
    result.store();
}

void queue_all_reduce(Call& call, const TensorView& input, const TensorView& output,
                      const ReduceOptions& options) {
    const Check& check = call.check();
    check.input("input", input);
    check.output("output", output);
    check.dtype("output", output, input.dtype());
    check.shape("output", output, input.shape());
    check_op(check, options.op);
    if (!detail::same_view(input, output)) {
        check.apart("input", input, "output", output);
    }
    if (input.element_count() == 0) {
        return;
    }
    Stream& stream = call.fork();
    if (call.size() == 1) {
        return copy(input, output, stream);
    }
    const Staged result(output, call.transport().reduction_type(input.dtype(), options.op), stream);
    const bool is_direct = input.is_contiguous() && input.dtype() == result.view().dtype();
    if (!is_direct) {
        copy(input, result.view(), stream);
    }
    call.transport().all_reduce(is_direct ? input : result.view(), result.view(), options.op, stream,
                                call.operation());
    result.store();
}

void queue_broadcast(Call& call, const TensorView& tensor, int root) {
    call.check().output("tensor", tensor);
    check_rank(call, "root", root);
    if (tensor.element_count() == 0) {
        return;
    }
    Stream& stream = call.fork();
    if (call.size() == 1) {
        return;
    }
    const Staged staged(tensor, stream);
    const bool is_root = call.rank() == root;
    call.transport().broadcast(is_root ? staged.load() : staged.view(), root, stream, call.operation());
    if (!is_root) {
        staged.store();
    }
}

/// Either view may be absent. Neither peer is this rank.
void queue_messages(Call& call, const TensorView& outgoing, int to, const TensorView& incoming, int from) {
    Stream& stream = call.fork();
    const Staged source(outgoing, stream);
    const Staged result(incoming, stream);
    call.transport().send_receive(source.load(), to, result.view(), from, stream, call.operation());
    result.store();
}

void check_lone_peer(const Call& call, std::string_view name, int peer) {
    check_rank(call, name, peer);
    call.check().that(peer != call.rank(), "`{}` is this rank, which would wait for itself; use send_receive",
                      name);
    if (const char* reason = call.transport().why_no_lone_messages()) {
        call.check().fail("{}", reason);
    }
}

void queue_send(Call& call, const TensorView& tensor, int to) {
    call.check().input("tensor", tensor);
    check_lone_peer(call, "to", to);
    queue_messages(call, tensor, to, {}, -1);
}

void queue_receive(Call& call, const TensorView& tensor, int from) {
    call.check().output("tensor", tensor);
    check_lone_peer(call, "from", from);
    queue_messages(call, {}, -1, tensor, from);
}

void queue_send_receive(Call& call, const TensorView& outgoing, int to, const TensorView& incoming,
                        int from) {
    const Check& check = call.check();
    check.input("outgoing", outgoing);
    check.output("incoming", incoming);
    check.apart("outgoing", outgoing, "incoming", incoming);
    check_rank(call, "to", to);
    check_rank(call, "from", from);
    check.that((to == call.rank()) == (from == call.rank()),
               "`to` is {} and `from` is {}, but a rank that sends to itself must also receive from itself",
               to, from);
    if (to != call.rank()) {
        return queue_messages(call, outgoing, to, incoming, from);
    }
    check.dtype("incoming", incoming, outgoing.dtype());
    check.shape("incoming", incoming, outgoing.shape());
    Stream& stream = call.fork();
    copy(outgoing, incoming, stream);
    if (call.size() > 1) {  // A link on which every rank takes part in every call still expects this one.
        call.transport().send_receive({}, -1, {}, -1, stream, call.operation());
    }
}

}  // namespace

Group Group::alone(const Device& device) {
    auto roster = std::make_shared<detail::Roster>();
    roster->world_ranks = {0};
    return Group(detail::GroupState::make(std::move(roster), device));
}

Group::Group(std::shared_ptr<detail::GroupState> state) : state_(std::move(state)) {}

int Group::rank() const {
    return state_->roster()->rank;
}

int Group::size() const {
    return state_->roster()->size();
}

const Device& Group::device() const {
    return state_->device();
}

void Group::all_gather(const TensorView& part, const TensorView& whole, Stream& stream,
                       const GatherOptions& options) const {
    Call call(*state_, "all_gather", stream);
    queue_all_gather(call, part, whole, options);
    call.join();
}

Pending Group::all_gather_async(const TensorView& part, const TensorView& whole, Stream& stream,
                                const GatherOptions& options) const {
    Call call(*state_, "all_gather", stream);
    queue_all_gather(call, part, whole, options);
    return call.finish();
}

void Group::reduce_scatter(const TensorView& whole, const TensorView& part, Stream& stream,
                           const ReduceScatterOptions& options) const {
    Call call(*state_, "reduce_scatter", stream);
    queue_reduce_scatter(call, whole, part, options);
    call.join();
}

Pending Group::reduce_scatter_async(const TensorView& whole, const TensorView& part, Stream& stream,
                                    const ReduceScatterOptions& options) const {
    Call call(*state_, "reduce_scatter", stream);
    queue_reduce_scatter(call, whole, part, options);
    return call.finish();
}

void Group::all_reduce(const TensorView& input, const TensorView& output, Stream& stream,
                       const ReduceOptions& options) const {
    Call call(*state_, "all_reduce", stream);
    queue_all_reduce(call, input, output, options);
    call.join();
}

Pending Group::all_reduce_async(const TensorView& input, const TensorView& output, Stream& stream,
                                const ReduceOptions& options) const {
    Call call(*state_, "all_reduce", stream);
    queue_all_reduce(call, input, output, options);
    return call.finish();
}

void Group::broadcast(const TensorView& tensor, int root, Stream& stream) const {
    Call call(*state_, "broadcast", stream);
    queue_broadcast(call, tensor, root);
    call.join();
}

Pending Group::broadcast_async(const TensorView& tensor, int root, Stream& stream) const {
    Call call(*state_, "broadcast", stream);
    queue_broadcast(call, tensor, root);
    return call.finish();
}

void Group::send(const TensorView& tensor, int to, Stream& stream) const {
    Call call(*state_, "send", stream);
    queue_send(call, tensor, to);
    call.join();
}

Pending Group::send_async(const TensorView& tensor, int to, Stream& stream) const {
    Call call(*state_, "send", stream);
    queue_send(call, tensor, to);
    return call.finish();
}

void Group::receive(const TensorView& tensor, int from, Stream& stream) const {
    Call call(*state_, "receive", stream);
    queue_receive(call, tensor, from);
    call.join();
}

Pending Group::receive_async(const TensorView& tensor, int from, Stream& stream) const {
    Call call(*state_, "receive", stream);
    queue_receive(call, tensor, from);
    return call.finish();
}

void Group::send_receive(const TensorView& outgoing, int to, const TensorView& incoming, int from,
                         Stream& stream) const {
    Call call(*state_, "send_receive", stream);
    queue_send_receive(call, outgoing, to, incoming, from);
    call.join();
}

Pending Group::send_receive_async(const TensorView& outgoing, int to, const TensorView& incoming, int from,
                                  Stream& stream) const {
    Call call(*state_, "send_receive", stream);
    queue_send_receive(call, outgoing, to, incoming, from);
    return call.finish();
}

}  // namespace weft
