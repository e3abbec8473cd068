find_package(Catch2 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp *.cu)
list(FILTER sources EXCLUDE REGEX "^(programs|reference|compatibility)/")
weft_select_sources(sources)
if(NOT TARGET weft_hopper)
  list(FILTER sources EXCLUDE REGEX "/sm90/")
endif()
set(WEFT_TEST_FILES ".*" CACHE STRING "A pattern for the NAME of each NAME_test.cpp to build")
set(test_files ${sources})
list(FILTER sources EXCLUDE REGEX "_test\\.cpp$")
list(FILTER test_files INCLUDE REGEX "/(${WEFT_TEST_FILES})_test\\.cpp$")
list(APPEND sources ${test_files})

# The modules' private headers and the libraries behind them, but not their objects, which come from the archive.
add_library(weft_private_headers INTERFACE)
target_link_libraries(weft_private_headers INTERFACE weft_ops)
target_include_directories(weft_private_headers INTERFACE
  ${PROJECT_SOURCE_DIR}/ops/src ${PROJECT_SOURCE_DIR}/comm/src ${PROJECT_SOURCE_DIR}/runtime/src)

add_executable(weft-tests ${sources})
weft_set_build_options(weft-tests)
target_include_directories(weft-tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(weft-tests PRIVATE weft_reference weft_synthetic weft_private_headers Catch2::Catch2)
target_compile_definitions(weft-tests PRIVATE WEFT_HAS_HOPPER_KERNELS=$<TARGET_EXISTS:weft_hopper>)
# Catch2's macros are slow to optimise, and Catch2 2 compiles its whole runner into main.cpp.
target_compile_options(weft-tests PRIVATE "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<NOT:$<CONFIG:Debug>>>:-O1>")
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)

# Open MPI's settings for running as root and with more ranks than cores. Other launchers ignore them.
set(launcher_environment
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none
  PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe PRTE_MCA_hwloc_default_binding_policy=none
  OPENBLAS_NUM_THREADS=1)

# weft_add_mpi_test(name ranks seconds target [arguments ...])
function(weft_add_mpi_test name ranks seconds target)
  add_test(NAME ${name}
    COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} $<TARGET_FILE:${target}> ${ARGN})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "${launcher_environment}" PROCESSORS ${ranks} TIMEOUT ${seconds})
endfunction()

foreach(ranks 1 2 3 4)
  weft_add_mpi_test(ranks-${ranks} ${ranks} 1200 weft-tests)
endforeach()

# The groups of these tests then have every size from 1 to 8.
weft_add_mpi_test(invariant-8-ranks 8 600 weft-tests --device cpu "[invariant]")

# In a fresh process, where no kernel has been loaded, and with few hardware queues.
foreach(queues 1 8)
  weft_add_mpi_test(first-call-${queues}-queues 2 120 weft-tests "[first-call]")
  set_property(TEST first-call-${queues}-queues APPEND PROPERTY
    ENVIRONMENT CUDA_MODULE_LOADING=LAZY CUDA_DEVICE_MAX_CONNECTIONS=${queues})
endforeach()

# Whether a long message can overrun its receiver depends on how Open MPI moves it. Its default reads the sender's
# memory directly, which the scripts turn off for the other tests.
weft_add_mpi_test(disagreement-default 3 120 weft-tests --device cpu "[disagreement]")
weft_add_mpi_test(disagreement-tcp 3 120 weft-tests --device cpu "[disagreement]")
set_property(TEST disagreement-default APPEND PROPERTY
  ENVIRONMENT_MODIFICATION OMPI_MCA_btl_vader_single_copy_mechanism=unset:)
set_property(TEST disagreement-tcp APPEND PROPERTY
  ENVIRONMENT OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo)

weft_add_mpi_test(one-rank-fails 2 60 weft-tests --device cpu "[fails-on-purpose]")
set_tests_properties(one-rank-fails PROPERTIES PASS_REGULAR_EXPRESSION "rank 1: failure.*0 passed, 1 failed")

if(WEFT_BUILD_TOOLS)
  weft_add_mpi_test(example-custom-kernel 3 120 weft-custom-kernel)
  weft_add_mpi_test(example-engine 4 120 weft-engine)
endif()

add_test(NAME headers-declare-errors COMMAND ${CMAKE_COMMAND} -DCOMPILER=${CMAKE_CXX_COMPILER}
  -DROOT=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/programs/headers_declare_errors.cmake)

# What takes a process of its own, since MPI starts only once in each.
add_executable(weft-lifecycle programs/lifecycle.cpp)
add_executable(weft-without-mpi programs/without_mpi.cpp)
add_executable(weft-heap-allocations programs/heap_allocations.cpp)
foreach(program weft-lifecycle weft-without-mpi weft-heap-allocations)
  weft_set_build_options(${program})
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${program} PRIVATE weft::weft MPI::MPI_CXX)
endforeach()
add_test(NAME without-mpi COMMAND weft-without-mpi)
weft_add_mpi_test(heap-allocations 4 60 weft-heap-allocations)
set_property(TEST heap-allocations APPEND PROPERTY ENVIRONMENT WEFT_CHECK_CALLS=0)
foreach(scenario owns-mpi needs-threads outlives-mpi serves suspended-in-messages suspended-in-flags)
  weft_add_mpi_test(lifecycle-${scenario} 2 60 weft-lifecycle ${scenario})
endforeach()
# These end without MPI_Finalize, which the launcher reports as a failure.
foreach(scenario unwinds unwinds-past-messages unwinds-past-flags times-out outlives-a-rank)
  weft_add_mpi_test(lifecycle-${scenario} 2 60 weft-lifecycle ${scenario})
  set_tests_properties(lifecycle-${scenario} PROPERTIES PASS_REGULAR_EXPRESSION "as expected")
endforeach()
# Otherwise Open MPI ends the job as soon as the rank has gone.
set_property(TEST lifecycle-outlives-a-rank APPEND PROPERTY
  ENVIRONMENT OMPI_MCA_orte_allowed_exit_without_sync=1)

# For the tests of weft-bench check.
add_library(weft-faulty-link MODULE programs/faulty_link.cpp)
weft_set_build_options(weft-faulty-link)
target_link_libraries(weft-faulty-link PRIVATE MPI::MPI_CXX)

if(WEFT_WITH_CUDA)
  add_subdirectory(programs/fake_machine)
  weft_add_mpi_test(graph-on-one-queue 2 120 weft-tests "[branches]")
  set_property(TEST graph-on-one-queue APPEND PROPERTY ENVIRONMENT CUDA_DEVICE_MAX_CONNECTIONS=1)
endif()
