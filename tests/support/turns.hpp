#pragma once

#include "environment.hpp"

namespace weft::test {

/// Deals out cases that need no communication: true on one rank per call, and on the next rank at the next.
inline bool my_turn() {
    static int calls = 0;
    return calls++ % world().size() == world().rank();
}

}  // namespace weft::test
