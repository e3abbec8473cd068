cmake_minimum_required(VERSION 3.25)
project(weft VERSION 0.1.0 DESCRIPTION "Tensor parallelism for C++ programs" LANGUAGES CXX)

option(WEFT_BUILD_TOOLS "Build weft-run and weft-bench" ${PROJECT_IS_TOP_LEVEL})
option(WEFT_BUILD_TESTS "Build weft-tests" ${PROJECT_IS_TOP_LEVEL})
option(WEFT_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" OFF)
set(WEFT_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO (if nvcc is found), ON or OFF")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(WeftDependencies)
include(WeftModule)

# The one archive that users link. Each module adds its objects and public headers to it.
add_library(weft STATIC)
add_library(weft::weft ALIAS weft)
target_compile_features(weft PUBLIC cxx_std_20)
set_target_properties(weft PROPERTIES LINKER_LANGUAGE CXX)

add_subdirectory(runtime)
add_subdirectory(comm)
add_subdirectory(ops)

if(WEFT_BUILD_TOOLS)
  add_subdirectory(tools)
endif()
if(WEFT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
