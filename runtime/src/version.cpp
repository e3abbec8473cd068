#include <weft/version.hpp>

#define WEFT_QUOTE(token) #token
#define WEFT_TEXT_OF(macro) WEFT_QUOTE(macro)

namespace weft {

const char* version() {
    return WEFT_TEXT_OF(WEFT_VERSION_MAJOR) "." WEFT_TEXT_OF(WEFT_VERSION_MINOR) "." WEFT_TEXT_OF(
        WEFT_VERSION_PATCH);
}

}  // namespace weft
