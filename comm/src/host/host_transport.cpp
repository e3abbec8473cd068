#include "host/host_transport.hpp"

#include <cstring>
#include <utility>
#include <vector>

#include "host/reduce.hpp"

namespace weft::detail {
namespace {

/// Up to this size an all-reduce sends everything to everyone, which takes one round instead of two.
constexpr std::int64_t one_round_bytes = std::int64_t{32} * 1024;

/// An operation as it runs on the stream's thread. Its time counts from construction.
class Execution {
public:
    Execution(Link& link, int channel, const Operation& operation)
        : link_(link), channel_(channel), roster_(*operation.roster), deadline_(operation) {}

    int rank() const { return roster_.rank; }

    /// Sends `outgoing(peer)` to every other rank, and fills `incoming(peer)` from it. Either may be absent.
    template <class Outgoing, class Incoming>
    void exchange(const Outgoing& outgoing, const Incoming& incoming) const {
        exchange({.sends = with_every_peer(outgoing), .receives = with_every_peer(incoming)});
    }

    void exchange(const Exchange& transfers) const {
        link_.exchange(messages(transfers.sends), messages(transfers.receives), tag(transfers.traffic),
                       deadline_);
    }

    int await_sender() const { return link_.await_sender(tag(Traffic::message), deadline_); }

    void all_gather(const TensorView& part, const TensorView& whole, const Partition& rows) const {
        exchange([&](int) { return part; }, [&](int peer) { return whole.rows(rows.range(peer)); });
        void* const own_rows = whole.rows(rows.range(rank())).data();
        if (part.bytes() > 0 && part.data() != own_rows) {
            std::memcpy(own_rows, part.data(), part.bytes());
        }
    }

    /// Gives every rank its `term_for(rank)`, and reduces those for this one. `inbox` has a row for each
    /// peer.
    template <class Term>
    void reduce(const Term& term_for, const TensorView& inbox, const TensorView& result, ReduceOp op) const {
        const auto term_from = [&](int peer) {
            const int row = peer < rank() ? peer : peer - 1;
            return peer == rank() ? term_for(peer) : inbox.rows({row, row + 1});
        };
        exchange(term_for, term_from);
        std::vector<const void*> terms(roster_.size());
        for (int peer = 0; peer < roster_.size(); ++peer) {
            terms[peer] = term_from(peer).data();
        }
        reduce_in_order(terms, result.data(), result.element_count(), result.dtype(), op);
    }

private:
    int tag(Traffic traffic) const { return 2 * channel_ + (traffic == Traffic::message ? 1 : 0); }

    template <class ViewFor>
    std::vector<Transfer> with_every_peer(const ViewFor& view_for) const {
        std::vector<Transfer> list;
        for (int peer = 0; peer < roster_.size(); ++peer) {
            const TensorView view = peer == rank() ? TensorView() : view_for(peer);
            if (view.bytes() > 0) {
                list.push_back({peer, view});
            }
        }
        return list;
    }

    static std::vector<Message> messages(const std::vector<Transfer>& transfers) {
        std::vector<Message> list;
        list.reserve(transfers.size());
        for (const auto& [peer, tensor] : transfers) {
            list.push_back({peer, static_cast<std::byte*>(tensor.data()), tensor.bytes()});
        }
        return list;
    }

    Link& link_;
    int channel_;
    const Roster& roster_;
    Deadline deadline_;
};

/// Room for every peer's contribution to `result`. As a Tensor it is never freed after a failure, when a
/// message may still be on its way into it.
Tensor make_inbox(const TensorView& result, Stream& stream, const Operation& operation) {
    return {{operation.roster->size() - 1, result.element_count()}, result.dtype(), stream};
}

class HostTransport final : public Transport {
public:
    HostTransport(std::shared_ptr<Link> link, int channel) : link_(std::move(link)), channel_(channel) {}

    const char* why_no_lone_messages() const override {
        return link_->is_point_to_point() ? nullptr
                                          : "a bootstrap callback carries host memory only in calls that all "
                                            "ranks make; use send_receive on all of them, or MPI";
    }

    bool can_receive_any() const override { return link_->is_point_to_point(); }

    void all_gather(const TensorView& part, const TensorView& whole, const Partition& rows, Stream& stream,
                    const Operation& operation) override {
        enqueue(stream, operation, [=](const Execution& run) { run.all_gather(part, whole, rows); });
    }

    void reduce_scatter(const TensorView& whole, const TensorView& part, const Partition& rows, ReduceOp op,
                        Stream& stream, const Operation& operation) override {
        const Tensor inbox = make_inbox(part, stream, operation);
        enqueue(stream, operation, [=, terms = TensorView(inbox)](const Execution& run) {
            run.reduce([&](int rank) { return whole.rows(rows.range(rank)); }, terms, part, op);
        });
    }

    void all_reduce(const TensorView& input, const TensorView& output, ReduceOp op, Stream& stream,
                    const Operation& operation) override {
        if (input.bytes() <= one_round_bytes) {
            const Tensor inbox = make_inbox(output, stream, operation);
            enqueue(stream, operation, [=, terms = TensorView(inbox)](const Execution& run) {
                run.reduce([&](int) { return input; }, terms, output, op);
            });
            return;
        }
        const Shape flat{input.element_count()};
        const Partition shares = Partition::balanced(flat[0], operation.roster->size());
        const TensorView totals = output.reshaped(flat);
        const TensorView share = totals.rows(shares.range(operation.roster->rank));
        reduce_scatter(input.reshaped(flat), share, shares, op, stream, operation);
        all_gather(share, totals, shares, stream, operation);
    }

    void broadcast(const TensorView& tensor, int root, Stream& stream, const Operation& operation) override {
        enqueue(stream, operation, [=](const Execution& run) {
            run.exchange([&](int) { return run.rank() == root ? tensor : TensorView(); },
                         [&](int peer) { return peer == root ? tensor : TensorView(); });
        });
    }

    void exchange(const Exchange& transfers, Stream& stream, const Operation& operation) override {
        enqueue(stream, operation, [=](const Execution& run) { run.exchange(transfers); });
    }

    void receive_any(const TensorView& tensor, const TensorView& sender, Stream& stream,
                     const Operation& operation) override {
        enqueue(stream, operation, [=](const Execution& run) {
            const int peer = run.await_sender();
            run.exchange({.traffic = Traffic::message, .receives = {{peer, tensor}}});
            if (sender) {
                *static_cast<std::int32_t*>(sender.data()) = peer;
            }
        });
    }

    std::unique_ptr<Transport> split(const SplitPlan& plan) override {
        return plan.roster && link_->is_point_to_point() ? make_host_transport(link_, plan.channel) : nullptr;
    }

private:
    void enqueue(Stream& stream, const Operation& operation, std::function<void(const Execution&)> function) {
        stream.enqueue([link = link_, channel = channel_, operation, body = std::move(function)] {
            try {
                body(Execution(*link, channel, operation));
            } catch (...) {
                operation.roster->job->fail(std::current_exception());
            }
        });
    }

    std::shared_ptr<Link> link_;
    int channel_;
};

}  // namespace

std::unique_ptr<Transport> make_host_transport(std::shared_ptr<Link> link, int channel) {
    return std::make_unique<HostTransport>(std::move(link), channel);
}

}  // namespace weft::detail
