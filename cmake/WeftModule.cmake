# Compiles C++ sources together, so that their headers are read once: all below each folder of a module's src/, and
# elsewhere those of each folder, a dozen at a time.
function(weft_join_sources target)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    if(folder MATCHES "^src/([^/]+)")
      set(group ${target}_${CMAKE_MATCH_1})
    else()
      string(REPLACE "${PROJECT_SOURCE_DIR}" "" folder "${target}/${folder}")
      string(MAKE_C_IDENTIFIER "${folder}" folder)
      list(APPEND in_${folder} ${source})
      list(LENGTH in_${folder} count)
      math(EXPR part "(${count} - 1) / 12")
      set(group ${folder}_${part})
    endif()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${WEFT_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
  # GCC takes a source that is included for a header, whose types must not hold those of an unnamed namespace.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endfunction()

# The same for the CUDA files of a list, four at a time, which CMake does only from 3.31 on.
function(weft_join_kernels list)
  set(kernels ${${list}})
  list(FILTER kernels INCLUDE REGEX "\\.cu$")
  list(FILTER ${list} EXCLUDE REGEX "\\.cu$")
  set(part 0)
  while(kernels)
    list(SUBLIST kernels 0 4 joined)
    list(REMOVE_ITEM kernels ${joined})
    list(TRANSFORM joined REPLACE ".+" "#include \"${CMAKE_CURRENT_SOURCE_DIR}/\\0\"\n")
    string(JOIN "" text ${joined})
    file(CONFIGURE OUTPUT kernels_${part}.cu CONTENT "@text@" @ONLY)
    list(APPEND ${list} ${CMAKE_CURRENT_BINARY_DIR}/kernels_${part}.cu)
    math(EXPR part "${part} + 1")
  endwhile()
  set(${list} ${${list}} PARENT_SCOPE)
endfunction()

# The language level and warnings that all of Weft's own code is built with.
function(weft_set_build_options target)
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF CXX_SCAN_FOR_MODULES OFF
    CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON
    POSITION_INDEPENDENT_CODE ON
    COMPILE_WARNING_AS_ERROR ${WEFT_WARNINGS_AS_ERRORS})
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic;-Wshadow;-Wnon-virtual-dtor;-Wfloat-conversion>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra;--expt-relaxed-constexpr>")
  weft_join_sources(${target})
endfunction()

set(WEFT_CUDA_ONLY "\\.cu$|(^|/)(cuda|nccl|cublaslt|sm90|no_sm90)/")

# Drops from a list of sources those that are not for this build.
function(weft_select_sources list)
  if(WEFT_WITH_CUDA)
    list(FILTER ${list} EXCLUDE REGEX "(^|/)no_cuda/")
  else()
    list(FILTER ${list} EXCLUDE REGEX "${WEFT_CUDA_ONLY}")
  endif()
  set(${list} ${${list}} PARENT_SCOPE)
endfunction()

# weft_add_module(name [USES module] [EXCLUDE regex] [LIBRARIES ...] [CUDA_LIBRARIES ...])
#
# Builds this folder's src/ as the object library weft_<name> and adds it to libweft.a. A module sees its own
# headers, and the include/ and internal/ of the module that it USES, which keeps the dependencies one-way.
# .cu files and the folders of WEFT_CUDA_ONLY need CUDA; without it, folders named no_cuda/ stand in for them.
function(weft_add_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "USES;EXCLUDE" "LIBRARIES;CUDA_LIBRARIES")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} src/*.cpp src/*.cu)
  if(arg_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX "${arg_EXCLUDE}")
  endif()
  weft_select_sources(sources)
  if(WEFT_UNITY_BUILD)
    weft_join_kernels(sources)
  endif()
  if(WEFT_WITH_CUDA)
    list(APPEND arg_LIBRARIES ${arg_CUDA_LIBRARIES})
  endif()

  add_library(weft_${name} OBJECT ${sources})
  weft_set_build_options(weft_${name})
  target_include_directories(weft_${name} PUBLIC include internal PRIVATE src)
  target_link_libraries(weft_${name} PUBLIC ${arg_LIBRARIES})
  if(arg_USES)
    target_link_libraries(weft_${name} PUBLIC weft_${arg_USES})
  endif()

  target_sources(weft PRIVATE $<TARGET_OBJECTS:weft_${name}>)
  target_include_directories(weft PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  # An installed package finds these anew: see weft-config.cmake.in.
  target_link_libraries(weft PRIVATE "$<BUILD_INTERFACE:${arg_LIBRARIES}>")
endfunction()
