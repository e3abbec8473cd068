file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(weft-run ${sources})
weft_set_build_options(weft-run)
target_link_libraries(weft-run PRIVATE weft_tools_common)
