#include "support/environment.hpp"

#include <stdexcept>

namespace weft::test {
namespace {

const Context* current_context = nullptr;
Cases current_cases = Cases::all;

}  // namespace

const Context& context() {
    if (current_context == nullptr) {
        throw std::logic_error("the Context exists only while tests run");
    }
    return *current_context;
}

void set_context(const Context* context) {
    current_context = context;
}

Cases chosen_cases() {
    return current_cases;
}

void choose_cases(Cases cases) {
    current_cases = cases;
}

}  // namespace weft::test
