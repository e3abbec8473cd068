# The .cu files hold the example's own kernels. Without CUDA they build as plain C++.
set(kernels llama/adamw.cu llama/attention.cu llama/decode.cu)
add_executable(weft-llama
  llama/config.cpp llama/flat_layout.cpp llama/main.cpp llama/model.cpp llama/train.cpp ${kernels})
weft_set_build_options(weft-llama)
target_link_libraries(weft-llama PRIVATE weft_tools_common nlohmann_json::nlohmann_json)

if(WEFT_WITH_CUDA)
  target_compile_options(weft-llama PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda>)
  target_link_libraries(weft-llama PRIVATE CUDA::cudart_static)
else()
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
endif()
