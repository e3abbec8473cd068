#include "support/catch.hpp"

#if WEFT_CATCH_VERSION == 3
#include <catch2/internal/catch_test_failure_exception.hpp>
#endif

#include "support/scoreboard.hpp"

namespace weft::test {

void skip(std::string_view reason) {
    scoreboard().note_skip(reason);
    throw Catch::TestFailureException{};  // Both versions take this as "stop here", and record nothing.
}

std::string missing_words(std::string_view message, std::initializer_list<std::string_view> words) {
    for (const std::string_view word : words) {
        if (message.find(word) == std::string_view::npos) {
            return "no '" + std::string(word) + "' in: " + std::string(message);
        }
    }
    return {};
}

}  // namespace weft::test
