#include "report.hpp"

#include <algorithm>
#include <cstdio>
#include <span>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <weft/version.hpp>

#include "common/output_file.hpp"
#include "files/atomic_file.hpp"
#include "mlp_presets.hpp"

namespace weft::bench {
namespace {

using Json = nlohmann::ordered_json;
using Table = std::vector<std::vector<std::string>>;

Json to_json(const Description& description) {
    Json object = Json::object();
    for (const auto& field : description) {
        std::visit([&](const auto& value) { object[field.first] = value; }, field.second);
    }
    return object;
}

/// "tokens 16, activation relu, bias". Switches that are off are left out.
std::string to_text(const Description& description) {
    std::vector<std::string> parts;
    const Json object = to_json(description);
    for (const auto& [name, value] : object.items()) {
        if (!value.is_boolean()) {
            parts.push_back(name + " " + (value.is_string() ? value.get<std::string>() : value.dump()));
        } else if (value.get<bool>()) {
            parts.push_back(name);
        }
    }
    return fmt::format("{}", fmt::join(parts, ", "));
}

double teraflops(const Outcome& outcome, const Result& result) {
    return result.variant == "communication" ? 0 : outcome.flops / result.timing.median_us * 1e-6;
}

std::vector<Result> timed_baselines(const Outcome& outcome) {
    std::vector<Result> baselines;
    std::ranges::copy_if(outcome.results, std::back_inserter(baselines),
                         [](const Result& result) { return result.is_baseline && result.fault.empty(); });
    return baselines;
}

/// The share of the communication's time that a variant does not add to the compute's. Only a contest that
/// times both of those alone has one.
std::optional<double> hidden_share(const Outcome& outcome, const Result& result) {
    const auto median_of = [&](std::string_view variant) {
        const auto found = std::ranges::find(outcome.results, variant, &Result::variant);
        return found == outcome.results.end() || &*found == &result ? 0 : found->timing.median_us;
    };
    const double compute = median_of("compute");
    const double communication = median_of("communication");
    if (compute == 0 || communication == 0) {
        return std::nullopt;
    }
    return 1 - (result.timing.median_us - compute) / communication;
}

/// The first column is aligned to the left, the last is free text, and the others are aligned to the right.
void print_aligned(const Table& table) {
    std::vector<std::size_t> widths(table.front().size());
    for (const std::vector<std::string>& row : table) {
        for (std::size_t column = 0; column + 1 < row.size(); ++column) {
            widths[column] = std::max(widths[column], row[column].size());
        }
    }
    for (const std::vector<std::string>& row : table) {
        fmt::print("  {:<{}}", row.front(), widths.front());
        for (std::size_t column = 1; column + 1 < row.size(); ++column) {
            fmt::print("  {:>{}}", row[column], widths[column]);
        }
        fmt::print("{}{}\n", row.back().empty() ? "" : "  ", row.back());
    }
}

void print_table(const Outcome& outcome) {
    const std::vector<Result> baselines = timed_baselines(outcome);
    Table table{{"variant", "median us", "min", "max", "TFLOP/s", "peak MiB", "check"}};
    for (const Result& baseline : baselines) {
        table.front().push_back("/" + baseline.variant);
    }
    table.front().emplace_back();
    for (const Result& result : outcome.results) {
        if (!result.fault.empty()) {
            table.push_back({result.variant, fmt::format("FAILED: {} {}", result.fault, result.plan)});
            continue;
        }
        const Timing& timing = result.timing;
        const double rate = teraflops(outcome, result);
        table.push_back(
            {result.variant, fmt::format("{:.1f}", timing.median_us), fmt::format("{:.1f}", timing.min_us),
             fmt::format("{:.1f}", timing.max_us), fmt::format("{:.{}f}", rate, rate < 10 ? 3 : 1),
             result.peak_bytes ? fmt::format("{:.1f}", static_cast<double>(*result.peak_bytes) / (1 << 20))
                               : "-",
             "ok"});
        for (const Result& baseline : baselines) {
            table.back().push_back(fmt::format("{:.3f}", timing.median_us / baseline.timing.median_us));
        }
        const std::optional<double> hidden = hidden_share(outcome, result);
        table.back().push_back(hidden ? fmt::format("hides {:.0f}%", 100 * *hidden) : result.plan);
    }
    fmt::print("\n{}: {}\n", outcome.name, to_text(outcome.shape));
    print_aligned(table);
}

Json to_json(const std::string& suite, DType dtype, const Outcome& outcome, const Result& result) {
    Json row{{"suite", suite},
             {"name", outcome.name},
             {"shape", to_json(outcome.shape)},
             {"dtype", to_string(outcome.dtype.value_or(dtype))},
             {"variant", result.variant},
             {"correct", result.fault.empty()}};
    for (const auto& [name, value] : result.figures) {
        row[name] = value;
    }
    if (!result.plan.empty()) {
        row["plan"] = result.plan;
    }
    if (!result.fault.empty()) {
        row["fault"] = result.fault;
        row["median_us"] = row["min_us"] = row["max_us"] = nullptr;
        return row;
    }
    row["median_us"] = result.timing.median_us;
    row["min_us"] = result.timing.min_us;
    row["max_us"] = result.timing.max_us;
    row["rounds"] = result.timing.rounds;
    row["tflops"] = teraflops(outcome, result);
    row["peak_bytes"] = result.peak_bytes ? Json(*result.peak_bytes) : Json();
    if (const std::optional<double> hidden = hidden_share(outcome, result)) {
        row["hidden_share"] = *hidden;
    }
    row["ratios"] = Json::object();
    for (const Result& baseline : timed_baselines(outcome)) {
        row["ratios"][baseline.variant] = result.timing.median_us / baseline.timing.median_us;
    }
    return row;
}

}  // namespace

Report::Report(std::string suite, const Session& session) : suite_(std::move(suite)), session_(session) {
    if (!session.settings.json.empty()) {
        tools::require_writable("--json", session.settings.json);
    }
    const int ranks = session.job.world().size();
    fmt::print("weft-bench {}: {} rank{} on {}\n", suite_, ranks, ranks == 1 ? "" : "s",
               session.job.device().name());
    std::fflush(stdout);
}

void Report::add(const Outcome& outcome) {
    if (outcome.text.empty()) {
        print_table(outcome);
    } else {
        fmt::print("{}", outcome.text);
    }
    std::fflush(stdout);
    outcomes_.push_back(outcome);
    write_json(/*info=*/nullptr);
}

void Report::add_info(const JobInfo& info) {
    Table facts{{"weft", version()}, {"visible_gpus", std::to_string(Device::cuda_count())}};
    for (const auto& [name, value] : session_.platform.facts()) {
        facts.push_back({name, value});
    }
    facts.push_back({"mpi", info.mpi});
    facts.push_back({"peer_memory", info.peer_memory});
    for (std::size_t rank = 0; rank < info.ranks.size(); ++rank) {
        facts.push_back({fmt::format("rank {}", rank), info.ranks[rank]});
    }
    print_aligned(facts);
    Table presets;
    for (const MlpShape& preset : mlp_presets()) {
        presets.push_back({preset.name, to_text(preset.description())});
    }
    fmt::print("\nMLP presets:\n");
    print_aligned(presets);
    Table strategies;
    for (const JobInfo::Strategy& strategy : info.strategies) {
        strategies.push_back({strategy.preset, strategy.overlap, strategy.reason});
    }
    fmt::print("\nTheir overlap on these ranks, under sequence parallelism:\n");
    print_aligned(strategies);
    write_json(&info);
}

void Report::write_json(const JobInfo* info) const {
    const std::string& path = session_.settings.json;
    if (path.empty()) {
        return;
    }
    Json document{{"device", session_.job.device().name()},
                  {"world_size", session_.job.world().size()},
                  {"shares_gpus", session_.job.context().shares_gpus()},
                  {"rows", Json::array()}};
    for (const auto& [name, value] : session_.platform.facts()) {
        document["machine"][name] = value;
    }
    for (const Outcome& outcome : outcomes_) {
        for (const Result& result : outcome.results) {
            document["rows"].push_back(to_json(suite_, session_.settings.dtype, outcome, result));
        }
    }
    if (info != nullptr) {
        document["machine"]["mpi"] = info->mpi;
        document["peer_memory"] = info->peer_memory;
        document["ranks"] = info->ranks;
        for (const JobInfo::Strategy& strategy : info->strategies) {
            document["strategies"][strategy.preset] = {{"overlap", strategy.overlap},
                                                       {"reason", strategy.reason}};
        }
        for (const MlpShape& preset : mlp_presets()) {
            document["mlp_presets"][preset.name] = to_json(preset.description());
        }
    }
    const std::string text = document.dump(1) + '\n';
    detail::AtomicFile file(path);
    file.append(std::as_bytes(std::span(text)));
    file.commit();
}

}  // namespace weft::bench
