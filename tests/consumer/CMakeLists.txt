# A user's project, which tools/scripts/test_package.sh builds: plain C++, with Weft installed or fetched.

cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(WEFT_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(weft GIT_REPOSITORY ${WEFT_GIT_URL} GIT_TAG ${WEFT_GIT_TAG})
  FetchContent_MakeAvailable(weft)
  if(TARGET weft-tests OR TARGET weft-run OR CMAKE_BUILD_TYPE)
    message(FATAL_ERROR "As a subproject, Weft must add no tests or tools, and leave the build type alone")
  endif()
else()
  find_package(weft 999 QUIET)
  if(weft_FOUND)
    message(FATAL_ERROR "Weft ${weft_VERSION} must not pass for a later release")
  endif()
  find_package(weft 0.0.1 REQUIRED)  # It must stand in for any earlier one.
endif()

add_executable(mlp ../../tools/examples/mlp.cpp)
target_link_libraries(mlp PRIVATE weft::weft)
