// weft-tests: every rank runs the same Catch2 tests in the same order, on one Context.

#define CATCH_CONFIG_RUNNER
#include "support/catch.hpp"

#if WEFT_CATCH_VERSION == 3
#include <catch2/catch_all.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>
#include <catch2/reporters/catch_reporter_streaming_base.hpp>
#endif

#include <algorithm>
#include <chrono>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include <mpi.h>

#include <weft/error.hpp>

#include "support/environment.hpp"
#include "support/scoreboard.hpp"

namespace weft::test {
namespace {

constexpr int bad_input = 2;

#if WEFT_CATCH_VERSION == 3
namespace clara = Catch::Clara;
#else
namespace clara = Catch::clara;
#endif

void report_assertion(const Catch::AssertionStats& stats, const std::vector<Catch::SectionInfo>& sections) {
    const Catch::AssertionResult& result = stats.assertionResult;
    if (result.isOk()) {
        return;
    }
    const std::string macro(result.getTestMacroName());
    const bool threw = result.getResultType() == Catch::ResultWas::ThrewException ||
                       result.getResultType() == Catch::ResultWas::FatalErrorCondition;
    std::ostringstream report;
    for (std::size_t depth = 1; depth < sections.size(); ++depth) {
        report << "  section: " << sections[depth].name << '\n';
    }
    report << "  " << result.getSourceInfo() << ": " << (threw ? "exception or signal at or after " : "")
           << result.getExpressionInMacro() << '\n';
    if (result.hasExpandedExpression()) {
        report << "  which is: " << result.getExpandedExpression() << '\n';
    }
    for (const auto& info : stats.infoMessages) {
        report << "  " << info.message << '\n';
    }
    scoreboard().note_failure(report.str(), threw || macro.starts_with("REQUIRE") || macro == "FAIL");
}

/// Hands Catch2's events to the scoreboard.
#if WEFT_CATCH_VERSION == 3
class RankReporter final : public Catch::StreamingReporterBase {
public:
    explicit RankReporter(Catch::ReporterConfig&& config) : StreamingReporterBase(std::move(config)) {}
    void assertionEnded(const Catch::AssertionStats& stats) override {
        report_assertion(stats, m_sectionStack);
    }
#else
class RankReporter final : public Catch::StreamingReporterBase<RankReporter> {
public:
    using StreamingReporterBase::StreamingReporterBase;
    void assertionStarting(const Catch::AssertionInfo& /*info*/) override {}
    bool assertionEnded(const Catch::AssertionStats& stats) override {
        report_assertion(stats, m_sectionStack);
        return true;
    }
#endif

    // NOLINTNEXTLINE(readability-identifier-naming): Catch2 looks for this name.
    static std::string getDescription() { return "Progress from rank 0, and failures from every rank"; }

    void testCaseStarting(const Catch::TestCaseInfo& info) override {
        StreamingReporterBase::testCaseStarting(info);
        scoreboard().start_test(info.name);
    }

    void testCaseEnded(const Catch::TestCaseStats& stats) override {
        StreamingReporterBase::testCaseEnded(stats);
        scoreboard().finish_test();
    }
};

struct Arguments {
    std::string device = "auto";
    std::string cases = "auto";
    int timeout_seconds = 120;
    bool keep_going = false;
};

/// Only rank 0 speaks, since every rank has the same complaint.
int refuse(int rank, const std::string& cause) {
    if (rank == 0) {
        std::cerr << "weft-tests: " << cause << '\n';
    }
    return bad_input;
}

/// Takes the [gpu] tests out of a selection, whose alternatives are separated by commas.
std::vector<std::string> without_gpu_tests(const std::vector<std::string>& selection) {
    if (selection.empty()) {
        return {"~[gpu]~[.]"};
    }
    std::vector<std::string> narrowed;
    for (const std::string& filter : selection) {
        std::string& text = narrowed.emplace_back("~[gpu]");
        for (const char letter : filter) {
            const bool separates = letter == ',' && text.back() != '\\';
            text += separates ? std::string(",~[gpu]") : std::string(1, letter);
        }
    }
    return narrowed;
}

int run_tests(Catch::Session& session, int rank) {
    Catch::ConfigData data = session.configData();
    if (!on_gpu()) {
        const Catch::Config& config = session.config();
        for (const auto& test :
             Catch::filterTests(Catch::getAllTestCasesSorted(config), config.testSpec(), config)) {
            if (test.getTestCaseInfo().tagsAsString().find("[gpu]") != std::string::npos) {
                scoreboard().start_test(test.getTestCaseInfo().name);
                scoreboard().note_skip("needs a GPU");
                scoreboard().finish_test();
            }
        }
        data.testsOrTags = without_gpu_tests(data.testsOrTags);
    }
#if WEFT_CATCH_VERSION == 3
    data.reporterSpecifications = {Catch::ReporterSpec("ranks", {}, {}, {})};
    data.allowZeroTests = true;
#else
    data.reporterName = "ranks";
#endif
    session.useConfigData(data);
    const bool catch_failed = session.run() != 0;
    if (scoreboard().is_empty()) {  // Only now known, since Catch2 adds the tags of -# as it runs.
        return refuse(rank, "no test matches the selection");
    }
    return std::max(scoreboard().finish_run(), catch_failed ? 1 : 0);
}

int run(int argc, char** argv, int rank) {
    if (rank != 0) {
        std::cout.rdbuf(nullptr);  // Catch2's help and lists.
    }
    Arguments arguments;
    Catch::Session session;
    session.configData().rngSeed = 1;  // Else a random order, or random generators, would differ by rank.
    session.cli(
        session.cli() | clara::Opt(arguments.device, "auto|cpu|cuda")["--device"]("where to run") |
        clara::Opt(arguments.cases,
                   "auto|all|sample|peer")["--cases"]("which of the layers' options to take") |
        clara::Opt(arguments.timeout_seconds, "seconds")["--timeout"]("the longest wait for another rank") |
        clara::Opt(arguments.keep_going)["--keep-going"]("at several ranks, go on after a failed CHECK"));
    std::streambuf* const errors = std::cerr.rdbuf(rank == 0 ? std::cerr.rdbuf() : nullptr);
    const int parse_status = session.applyCommandLine(argc, argv);
    std::cerr.rdbuf(errors);
    if (parse_status != 0) {
        return bad_input;
    }
    const Catch::ConfigData& data = session.configData();
    if (data.showHelp || data.listTests || data.listTags || data.listReporters) {
        session.run();
        return 0;
    }

    ContextOptions options{.share_gpus = true, .timeout = std::chrono::seconds(arguments.timeout_seconds)};
    if (arguments.device == "cpu" || arguments.device == "cuda") {
        options.device = arguments.device == "cpu" ? DeviceKind::cpu : DeviceKind::cuda;
    } else if (arguments.device != "auto") {
        return refuse(rank, "--device is '" + arguments.device + "', but must be auto, cpu or cuda");
    }
    const std::map<std::string, Cases> case_names{
        {"all", Cases::all}, {"sample", Cases::sample}, {"peer", Cases::peer}};
    if (arguments.cases != "auto" && !case_names.contains(arguments.cases)) {
        return refuse(rank, "--cases is '" + arguments.cases + "', but must be auto, all, sample or peer");
    }
    try {
        const Context job(options);
        const Cases usual = job.shares_gpus() ? Cases::sample : Cases::all;
        choose_cases(arguments.cases == "auto" ? usual : case_names.at(arguments.cases));
        std::cout << "weft-tests: " << job.world().size() << " rank(s) on " << job.device().name() << '\n';
        if (job.shares_gpus()) {
            std::cout << "notice: ranks share a GPU, so timings say nothing of the links between GPUs\n";
        }
        std::cout.flush();
        set_context(&job);
        scoreboard().start_run(arguments.keep_going);
        const int status = run_tests(session, rank);
        set_context(nullptr);
        return status;
    } catch (const InvalidArgument& error) {
        return refuse(rank, error.what());
    }
}

}  // namespace

CATCH_REGISTER_REPORTER("ranks", RankReporter)

}  // namespace weft::test

int main(int argc, char** argv) {
    // MPI starts here, not in the Context, because the scoreboard and some tests call it too.
    int thread_level = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &thread_level);
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int status = 1;
    try {
        status = weft::test::run(argc, argv, rank);
    } catch (const std::exception& error) {
        std::cerr << "weft-tests: rank " << rank << ": " << error.what() << '\n';
        MPI_Abort(MPI_COMM_WORLD, status);
    }
    MPI_Finalize();
    return status;
}
