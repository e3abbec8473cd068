#include "peer/control.hpp"

#include <fmt/format.h>

namespace weft::detail {

Control Control::initial() {
    WordPerRank flags{};
    flags.fill(first_epoch);
    const ChannelWords channel{.offered = flags,
                               .arrived = flags,
                               .consumed = flags,
                               .stored = flags,
                               .counters = {},
                               .epoch = first_epoch};
    Control control{};
    control.gathers.fill(channel);
    control.scatters.fill(channel);
    control.blocks.fill({.arrived = flags, .epoch = first_epoch});
    return control;
}

std::string blame(const Control* control, const void* flag) {
    std::string text;
    const auto consider = [&](const WordPerRank& flags, const char* fault) {
        for (int rank = 0; rank < most_peers; ++rank) {
            if (flag == &flags[rank]) {
                text = fmt::format("; rank {} {}", rank, fault);
            }
        }
    };
    for (const ChannelWords& channel : control->gathers) {
        consider(channel.offered, "did not start the gather");
        consider(channel.arrived, "offered rows that the copy engine did not fetch");
        consider(channel.consumed, "did not finish the last gather");
    }
    for (const ChannelWords& channel : control->scatters) {
        consider(channel.arrived, "did not send its term of the reduction");
        consider(channel.consumed, "did not finish the last reduction");
        consider(channel.stored, "is owed rows that this rank's GEMM did not store");
    }
    for (const BlockWords& block : control->blocks) {
        consider(block.arrived, "did not send its term of the small all-reduce");
    }
    return text;
}

}  // namespace weft::detail
