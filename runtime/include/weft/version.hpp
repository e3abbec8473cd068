#pragma once

// The build reads the version from here. docs/linking.md says what every later version keeps working.

#define WEFT_VERSION_MAJOR 0
#define WEFT_VERSION_MINOR 1
#define WEFT_VERSION_PATCH 0

/// For comparisons: version 1.2.3 is 10203.
#define WEFT_VERSION (WEFT_VERSION_MAJOR * 10000 + WEFT_VERSION_MINOR * 100 + WEFT_VERSION_PATCH)

namespace weft {

/// The version of the library that is linked, as "MAJOR.MINOR.PATCH".
const char* version();

}  // namespace weft
