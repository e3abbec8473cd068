find_package(CLI11 REQUIRED)

# What the tools share. Linking it gives "common/tool.hpp", the library's public headers and fmt.
add_library(weft_tools_common STATIC
  common/flags.cpp common/output_file.cpp common/tool.cpp common/trace_flag.cpp common/verdict.cpp)
weft_set_build_options(weft_tools_common)
target_include_directories(weft_tools_common PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(weft_tools_common PUBLIC weft::weft fmt::fmt PRIVATE CLI11::CLI11 MPI::MPI_CXX)

add_subdirectory(run)
add_subdirectory(bench)
add_subdirectory(examples)

# These parse flags, queue work and print, so more optimisation would only cost build time.
foreach(tool weft_tools_common weft-run weft-bench)
  target_compile_options(${tool} PRIVATE $<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O1>)
endforeach()
