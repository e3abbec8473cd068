#pragma once

// The all-reduce for small tensors: one launch, written once for a GPU's blocks and a CPU's thread.
//
// Ranks push into each other's inboxes, so every load is local. Calls alternate between two inboxes, and need
// no "consumed" flag: a rank that starts call n + 2 has seen every rank's flag of call n + 1, which each
// raised after it had finished call n.
//
// A norm changes only the last pass, which then reads the inbox by whole rows.

#include <array>
#include <cstddef>
#include <cstdint>

#include "matrix_ref.hpp"
#include "peer/control.hpp"
#include "row_norm.hpp"

namespace weft::detail {

/// Rows travel in packets of this many elements, the last one padded.
constexpr int travel_packet = 8;
/// The largest tensor, with its rows padded.
constexpr std::int64_t small_reduce_bytes = std::int64_t{1} << 20;
/// Two such tensors, each cut into equal parts of whole packets.
constexpr std::int64_t small_inbox_bytes =
    2 * (small_reduce_bytes + most_peers * travel_packet * sizeof(float));

inline std::int64_t padded_row_bytes(std::int64_t features, DType dtype) {
    return ceil_div(features, travel_packet) * travel_packet * size_of(dtype);
}

/// total = the ranks' terms in order, then the bias, then the residual, in fp32 and rounded once.
struct SmallAllReduce {
    WEFT_HOST_DEVICE NormedSum normed_sum() const { return {bias, residual, total, norm, rows, columns}; }

    MatrixRef term;
    MatrixRef bias;      ///< Optional.
    MatrixRef residual;  ///< Optional.
    MatrixRef total;     ///< May be the same view as the term or the residual.
    NormRef norm;        ///< Optional: of the total. Its output may be the same view as that or the term.
    std::int64_t rows = 0;
    std::int64_t columns = 0;

    /// One shot: every rank gets all terms and sums all. Two: each sums a part, and sends that to all.
    bool two_shots = false;
    int blocks = 1;  ///< On a GPU. The same in every call.
    int rank = 0;
    int size = 0;
    std::array<std::byte*, most_peers> inboxes{};  ///< By rank; two of small_inbox_bytes each.
    std::array<Control*, most_peers> controls{};
};

/// Matrices that follow each other in an inbox.
struct InboxTerms {
    static constexpr int loads_in_flight = 4;

    WEFT_HOST_DEVICE MatrixRef operator[](int index) const {
        MatrixRef matrix = first;
        matrix.data = static_cast<std::byte*>(first.data) + index * bytes_apart;
        return matrix;
    }

    MatrixRef first;
    int bytes_apart = 0;
    int count = 0;
};

/// Runs one thread's share. A Team has:
///
///     Values                              a packet in fp32, and add(sum, term)
///     load(matrix, row, column, count)    and store(matrix, row, column, count, values)
///     load_bias(matrix, row, column, count)
///     first(), stride()                   this thread's packets
///     meet(epoch)                         raises this block's flag on all other ranks, and awaits theirs
///
/// and with Norms, for a job that has a norm:
///
///     meet_all(epoch)                     the same, but awaits the flags of all blocks of all ranks
///     norm(terms, sum)                    runs this block's share of a NormedSum
template <class Team, bool Norms = false>
class SmallReducer {
public:
    /// A call takes the two epochs after `last_epoch`.
    WEFT_HOST_DEVICE SmallReducer(const SmallAllReduce& job, const Team& team, std::uint32_t last_epoch)
        : job_(job),
          team_(team),
          last_epoch_(last_epoch),
          per_row_(ceil_div(static_cast<int>(job.columns), travel_packet)),
          packets_(static_cast<int>(job.rows) * per_row_),
          part_(job.two_shots ? ceil_div(packets_, job.size) : packets_) {}

    WEFT_HOST_DEVICE void run() const {
        if (job_.two_shots) {
            send_sums();
        } else {
            send_term();
        }
        if constexpr (Norms) {
            store_normed_totals();
        } else {
            store_totals();
        }
    }

private:
    using Values = typename Team::Values;

    struct Place {
        int row;
        int column;
        int count;
    };

    WEFT_HOST_DEVICE void send_term() const {
        for (int i = team_.first(); i < part_; i += team_.stride()) {
            send_to_all(job_.rank, i, load(job_.term, i));
        }
    }

    WEFT_HOST_DEVICE void send_sums() const {
        for (int i = team_.first(); i < part_; i += team_.stride()) {
            for (int owner = 0; owner < job_.size && owner * part_ + i < packets_; ++owner) {
                send(owner, job_.rank, i, load(job_.term, owner * part_ + i));
            }
        }
        team_.meet(last_epoch_ + 1);
        const int own = job_.rank * part_;
        for (int i = team_.first(); i < part_ && own + i < packets_; i += team_.stride()) {
            send_to_all(job_.size + job_.rank, i, sum(i, own + i));
        }
    }

    WEFT_HOST_DEVICE void store_totals() const {
        team_.meet(last_epoch_ + 2);
        if (!job_.two_shots) {
            for (int i = team_.first(); i < part_; i += team_.stride()) {
                store_total(i, sum(i, i));
            }
            return;
        }
        for (int i = team_.first(); i < part_; i += team_.stride()) {
            for (int owner = 0; owner < job_.size && owner * part_ + i < packets_; ++owner) {
                store_total(owner * part_ + i, receive(job_.size + owner, i));
            }
        }
    }

    WEFT_HOST_DEVICE void store_normed_totals() const {
        const int slot_bytes = part_ * travel_packet * static_cast<int>(size_of(job_.term.dtype));
        InboxTerms terms{inbox(job_.rank), slot_bytes, job_.size};
        terms.first.row_stride = std::int64_t{per_row_} * travel_packet;
        NormedSum normed_sum = job_.normed_sum();
        if (job_.two_shots) {  // The owners' sums are complete, and lie end to end.
            terms = {terms[job_.size], 0, 1};
            normed_sum.bias = normed_sum.residual = MatrixRef();
        }
        // A row comes from several blocks, and this rank's other blocks must have read what it overwrites.
        team_.meet_all(last_epoch_ + 2);
        team_.norm(terms, normed_sum);
    }

    /// Of packet `i` of every slot, which is `packet` of the tensor.
    WEFT_HOST_DEVICE Values sum(int i, int packet) const {
        Values values = receive(0, i);
        for (int source = 1; source < job_.size; ++source) {
            team_.add(values, receive(source, i));
        }
        if (job_.bias) {
            const Place at = place(packet);
            team_.add(values, team_.load_bias(job_.bias, at.row, at.column, at.count));
        }
        if (job_.residual) {
            team_.add(values, load(job_.residual, packet));
        }
        return values;
    }

    /// A matrix with a row for each slot of `part_` packets.
    WEFT_HOST_DEVICE MatrixRef inbox(int rank) const {
        MatrixRef matrix;
        matrix.data = job_.inboxes[rank] + (last_epoch_ / 2 % 2) * small_inbox_bytes;
        matrix.row_stride = std::int64_t{part_} * travel_packet;
        matrix.column_stride = 1;
        matrix.dtype = job_.term.dtype;
        matrix.aligned_rows = true;
        return matrix;
    }

    WEFT_HOST_DEVICE void send(int to, int slot, int i, const Values& values) const {
        team_.store(inbox(to), slot, i * travel_packet, travel_packet, values);
    }

    WEFT_HOST_DEVICE void send_to_all(int slot, int i, const Values& values) const {
        for (int to = 0; to < job_.size; ++to) {
            send(to, slot, i, values);
        }
    }

    WEFT_HOST_DEVICE Values receive(int slot, int i) const {
        return team_.load(inbox(job_.rank), slot, i * travel_packet, travel_packet);
    }

    WEFT_HOST_DEVICE Place place(int packet) const {
        const int column = packet % per_row_ * travel_packet;
        const int left = static_cast<int>(job_.columns) - column;
        return {packet / per_row_, column, left < travel_packet ? left : travel_packet};
    }

    WEFT_HOST_DEVICE Values load(const MatrixRef& matrix, int packet) const {
        const Place at = place(packet);
        return team_.load(matrix, at.row, at.column, at.count);
    }

    WEFT_HOST_DEVICE void store_total(int packet, const Values& values) const {
        const Place at = place(packet);
        team_.store(job_.total, at.row, at.column, at.count, values);
    }

    const SmallAllReduce& job_;
    const Team& team_;
    std::uint32_t last_epoch_;
    int per_row_;
    int packets_;
    int part_;  // Packets in a slot.
};

}  // namespace weft::detail
