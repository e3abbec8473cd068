// The vocabulary layers on the CPU. A sum along a row of logits is one long chain, so it is kept in fp64.

#include <algorithm>
#include <map>
#include <vector>

#include "kernels/vocabulary/arithmetic.hpp"
#include "kernels/vocabulary/kernels.hpp"
#include "matrix_ref.hpp"

namespace weft::detail {

namespace {

void host_look_up(const TokenIds& ids, std::int64_t first_token, const TensorView& table,
                  const TensorView& y) {
    const MatrixRef source(table);
    const MatrixRef output(y);
    for (std::int64_t row = 0; row < y.size(0); ++row) {
        const std::int64_t token = first_token + row;
        ids.report_if_bad(token);
        const std::int64_t place = ids.place_of(token);
        const float absent = ids.is_bad(token) ? not_a_number : 0;
        for (std::int64_t column = 0; column < y.size(1); ++column) {
            output.set(row, column, place < 0 ? absent : source.get(place, column));
        }
    }
}

void host_add_by_id(const TokenIds& ids, const TensorView& dy, const TensorView& gradient) {
    std::map<std::int64_t, std::vector<std::int64_t>> tokens_by_place;
    for (std::int64_t token = 0; token < dy.size(0); ++token) {
        ids.report_if_bad(token);
        if (const std::int64_t place = ids.place_of(token); place >= 0) {
            tokens_by_place[place].push_back(token);
        }
    }
    const MatrixRef terms(dy);
    const MatrixRef output(gradient);
    for (const auto& [place, tokens] : tokens_by_place) {
        for (std::int64_t column = 0; column < dy.size(1); ++column) {
            float sum = 0;
            for (const std::int64_t token : tokens) {
                sum += terms.get(token, column);
            }
            output.set(place, column, output.get(place, column) + sum);
        }
    }
}

void host_summarize(const LossRows& rows, const TensorView& logits) {
    constexpr int batch_size = 64;
    const MatrixRef values(logits);
    for (std::int64_t token = 0; token < rows.tokens; ++token) {
        LogitSums<double> sums;
        std::array<float, batch_size> batch{};
        for (std::int64_t first = 0; first < logits.size(1); first += batch_size) {
            const auto count = static_cast<int>(std::min<std::int64_t>(batch_size, logits.size(1) - first));
            for (int i = 0; i < count; ++i) {
                batch[i] = values.get(token, first + i);
            }
            sums.add(batch, count);
        }
        const std::int64_t place = rows.targets.place_of(token);
        rows.summary(rows.rank, token) = {
            {sums.largest, static_cast<float>(sums.exponentials), static_cast<float>(sums.total)},
            place < 0 ? 0 : values.get(token, place)};
    }
}

void host_logit_gradients(const LossRows& rows, const TensorView& logits, const MatrixRef& d_losses,
                          const MatrixRef& d_logits) {
    const MatrixRef values(logits);
    for (std::int64_t token = 0; token < rows.tokens; ++token) {
        const LogitGradient gradient = rows.gradient(token, d_losses.get(token, 0));
        for (std::int64_t column = 0; column < logits.size(1); ++column) {
            d_logits.set(token, column, gradient(values.get(token, column), column));
        }
    }
}

void host_best_keys(const TensorView& logits, std::int64_t first_id, float sign, std::int64_t* keys) {
    const MatrixRef values(logits);
    for (std::int64_t token = 0; token < logits.size(0); ++token) {
        std::int64_t best = lowest_key;
        for (std::int64_t column = 0; column < logits.size(1); ++column) {
            best = std::max(best, ranking_key(sign * values.get(token, column), first_id + column));
        }
        keys[token] = best;
    }
}

class CpuVocabularyKernels final : public VocabularyKernels {
public:
    std::shared_ptr<IdFault> prepare(const Device& /*device*/) const override {
        return std::make_shared<IdFault>();
    }

    void look_up(const TokenIds& ids, std::int64_t first_token, const TensorView& table, const TensorView& y,
                 Stream& stream) const override {
        stream.enqueue([=] { host_look_up(ids, first_token, table, y); });
    }

    void add_by_id(const TokenIds& ids, const TensorView& dy, const TensorView& gradient,
                   Stream& stream) const override {
        stream.enqueue([=] { host_add_by_id(ids, dy, gradient); });
    }

    void report_bad_ids(const TokenIds& ids, std::int64_t tokens, Stream& stream) const override {
        stream.enqueue([=] {
            for (std::int64_t token = 0; token < tokens; ++token) {
                ids.report_if_bad(token);
            }
        });
    }

    void summarize(const LossRows& rows, const TensorView& logits, Stream& stream) const override {
        stream.enqueue([=] { host_summarize(rows, logits); });
    }

    void finish_losses(const LossRows& rows, const TensorView& losses, Stream& stream) const override {
        stream.enqueue([rows, output = MatrixRef(losses)] {
            for (std::int64_t token = 0; token < rows.tokens; ++token) {
                output.set(token, 0, rows.finish(token));
            }
        });
    }

    void logit_gradients(const LossRows& rows, const TensorView& logits, const TensorView& d_losses,
                         const TensorView& d_logits, Stream& stream) const override {
        stream.enqueue([=] { host_logit_gradients(rows, logits, MatrixRef(d_losses), MatrixRef(d_logits)); });
    }

    void best_keys(const TensorView& logits, std::int64_t first_id, bool negated, const TensorView& keys,
                   Stream& stream) const override {
        stream.enqueue([=] {
            host_best_keys(logits, first_id, negated ? -1.0F : 1.0F, static_cast<std::int64_t*>(keys.data()));
        });
    }

    void ids_of_keys(const TensorView& keys, const TensorView& ids, Stream& stream) const override {
        stream.enqueue([keys, output = IdsRef(ids)] {
            for (std::int64_t token = 0; token < keys.size(0); ++token) {
                output.set(token, id_of_key(static_cast<const std::int64_t*>(keys.data())[token]));
            }
        });
    }
};

}  // namespace

std::shared_ptr<VocabularyKernels> VocabularyKernels::for_cpu() {
    return std::make_shared<CpuVocabularyKernels>();
}

}  // namespace weft::detail
