# Results are checked with the tests' fp64 reference, which needs no test framework.
set(reference_folder ${PROJECT_SOURCE_DIR}/tests)

add_executable(weft-bench
  main.cpp settings.cpp info.cpp progress.cpp report.cpp tables.cpp
  contest.cpp expectation.cpp outcome.cpp platform.cpp ranks.cpp strategies.cpp workload.cpp
  clustering_suite.cpp domino_suite.cpp norm_suite.cpp overlap_suites.cpp small_all_reduce_suite.cpp tiled_suite.cpp
  collectives_suite.cpp collective_kinds.cpp
  gemm_suite.cpp gemm_epilogue.cpp fp8_variant.cpp
  mlp_suite.cpp mlp_presets.cpp mlp_reference.cpp
  ${reference_folder}/support/clustering_reference.cpp
  ${reference_folder}/support/compare.cpp ${reference_folder}/support/reference.cpp)
weft_set_build_options(weft-bench)
target_include_directories(weft-bench PRIVATE ${reference_folder})
# The synthetic group, peer memory, the bare reductions and atomic files are private to the library.
target_include_directories(weft-bench PRIVATE
  ${PROJECT_SOURCE_DIR}/ops/src ${PROJECT_SOURCE_DIR}/comm/src ${PROJECT_SOURCE_DIR}/runtime/src)
target_link_libraries(weft-bench PRIVATE
  weft_tools_common nlohmann_json::nlohmann_json MPI::MPI_CXX OpenBLAS::OpenBLAS)

if(WEFT_WITH_CUDA)
  target_sources(weft-bench PRIVATE cuda/bare_nccl.cpp cuda/cuda_platform.cpp)
  target_link_libraries(weft-bench PRIVATE CUDA::cublas CUDA::cudart_static NCCL::nccl)
else()
  target_sources(weft-bench PRIVATE no_cuda/no_cuda_platform.cpp)
endif()
