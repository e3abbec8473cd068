find_package(Catch2 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp *.cu)
if(NOT WEFT_WITH_CUDA)
  list(FILTER sources EXCLUDE REGEX "(^|/)cuda/")
endif()

# The modules' private headers and the libraries behind them, but not their objects, which come from the archive.
add_library(weft_private_headers INTERFACE)
target_link_libraries(weft_private_headers INTERFACE weft_ops)

add_executable(weft-tests ${sources})
weft_set_build_options(weft-tests)
target_include_directories(weft-tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(weft-tests PRIVATE weft::weft weft_private_headers Catch2::Catch2)
# Catch2's macros are slow to optimise, and Catch2 2 compiles its whole runner into main.cpp.
target_compile_options(weft-tests PRIVATE "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<NOT:$<CONFIG:Debug>>>:-O1>")
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)

# Open MPI's settings for running as root and with more ranks than cores. Other launchers ignore them.
set(launcher_environment
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none
  PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe PRTE_MCA_hwloc_default_binding_policy=none
  OPENBLAS_NUM_THREADS=1)

foreach(ranks 1 2 3 4)
  add_test(NAME ranks-${ranks}
    COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} $<TARGET_FILE:weft-tests>)
  set_tests_properties(ranks-${ranks} PROPERTIES
    ENVIRONMENT "${launcher_environment}" PROCESSORS ${ranks} TIMEOUT 1200)
endforeach()
