# What `cmake --install` and CPack deliver. No installed file names the prefix, so the tree can be moved.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The libraries behind libweft.a that have no CMake package of their own to rely on.
set(weft_library_files ${OpenBLAS_LIBRARY})
if(WEFT_WITH_CUDA)
  list(APPEND weft_library_files ${NCCL_LIBRARY} ${CUDA_cublasLt_LIBRARY} ${CUDA_cudart_static_LIBRARY})
endif()

set(weft_library_folders "")
set(weft_link_flags "")
foreach(file IN LISTS weft_library_files MPI_CXX_LIBRARIES)
  cmake_path(GET file PARENT_PATH folder)
  cmake_path(GET file STEM stem)
  if(NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES AND NOT folder IN_LIST weft_library_folders)
    list(APPEND weft_library_folders ${folder})
    string(APPEND weft_link_flags " -L${folder} -Wl,-rpath,${folder}")
  endif()
  string(REGEX REPLACE "^lib" " -l" flag ${stem})
  string(APPEND weft_link_flags ${flag})
endforeach()

install(TARGETS weft EXPORT weft-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY runtime/include/ comm/include/ ops/include/ TYPE INCLUDE)
install(DIRECTORY docs TYPE DOC)
install(FILES README.md TYPE DOC)
# The pages link to these.
install(FILES tools/examples/custom_kernel.cu tools/examples/engine.cpp DESTINATION ${CMAKE_INSTALL_DOCDIR}/tools/examples)
if(WEFT_BUILD_TOOLS)
  set_target_properties(weft-run weft-bench PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS weft-run weft-bench)
endif()

set(package_folder ${PROJECT_BINARY_DIR}/package)
set(config_destination ${CMAKE_INSTALL_LIBDIR}/cmake/weft)
configure_file(cmake/weft-config.cmake.in ${package_folder}/weft-config.cmake @ONLY)
write_basic_package_version_file(${package_folder}/weft-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${package_folder}/weft-config.cmake ${package_folder}/weft-config-version.cmake
  DESTINATION ${config_destination})
install(EXPORT weft-targets NAMESPACE weft:: DESTINATION ${config_destination})

file(RELATIVE_PATH include_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/weft.pc.in ${package_folder}/weft.pc @ONLY)
install(FILES ${package_folder}/weft.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_CONTACT "The Weft developers")
set(CPACK_PACKAGE_DIRECTORY ${package_folder})
set(CPACK_DEBIAN_PACKAGE_NAME libweft-dev)
set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libfmt-dev, libopenblas-dev, libopenmpi-dev")
set(flavour cpu)
if(WEFT_WITH_CUDA)
  set(flavour cuda${CUDAToolkit_VERSION_MAJOR})
  list(JOIN CMAKE_CUDA_ARCHITECTURES ", " built_for)
  set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "Built for the CUDA architectures ${built_for}.")
  # Not dependencies, since CUDA is often installed without apt.
  set(release ${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR})
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS "cuda-cudart-dev-${release}, libcublas-dev-${release}, libnccl-dev")
endif()
set(CPACK_PACKAGE_FILE_NAME weft-${PROJECT_VERSION}-${flavour}-${CMAKE_SYSTEM_PROCESSOR})
include(CPack)
