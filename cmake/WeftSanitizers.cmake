# The builds of tools/scripts/sanitize.sh, which need clang. They are made to compile fast rather than to run fast.

set(WEFT_SANITIZER "" CACHE STRING "Build with a sanitizer: address (with undefined behaviour) or thread")

if(WEFT_SANITIZER STREQUAL "address")
  set(sanitizer_flags -fsanitize=address,undefined)
elseif(WEFT_SANITIZER STREQUAL "thread")
  set(sanitizer_flags -fsanitize=thread)
elseif(WEFT_SANITIZER)
  message(FATAL_ERROR "WEFT_SANITIZER is '${WEFT_SANITIZER}', but must be address or thread")
endif()
if(WEFT_SANITIZER)
  # libstdc++ 12 trips the warning in its own std::stable_sort.
  add_compile_options(${sanitizer_flags} -D_GLIBCXX_ASSERTIONS -Wno-deprecated-declarations)
  add_link_options(${sanitizer_flags})
endif()

# Call it once the library's targets exist.
function(weft_add_fuzzer)
  file(GLOB file_sources runtime/src/files/*.cpp)
  set_source_files_properties(${file_sources} DIRECTORY runtime PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
  add_executable(weft-fuzz-safetensors tests/programs/fuzz_safetensors.cpp)
  weft_set_build_options(weft-fuzz-safetensors)
  target_link_libraries(weft-fuzz-safetensors PRIVATE weft::weft -fsanitize=fuzzer)
endfunction()
