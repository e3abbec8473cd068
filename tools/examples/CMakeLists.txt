# The .cu files hold the example's own kernels. Without CUDA they build as plain C++.
set(kernels
  llama/decode.cu llama/attention/attention.cu llama/attention/plain.cu llama/kernels/adamw.cu llama/kernels/finite.cu)
add_executable(weft-llama
  llama/main.cpp llama/train.cpp
  llama/model/block.cpp llama/model/flat_layout.cpp llama/model/loading.cpp llama/model/model.cpp
  llama/files/config.cpp llama/files/ids.cpp llama/files/training_state.cpp
  ${kernels})
weft_set_build_options(weft-llama)
target_link_libraries(weft-llama PRIVATE weft_tools_common)

if(WEFT_WITH_CUDA)
  target_sources(weft-llama PRIVATE llama/attention/flash.cu llama/attention/split.cu)
  if(WEFT_HOPPER_KERNELS AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.6)
    # Attention uses wgmma on sm_90a, which alone has it. The PTX for later GPUs stays that of sm_90.
    get_target_property(architectures weft-llama CUDA_ARCHITECTURES)
    list(TRANSFORM architectures REPLACE "^90-real$" "90a-real")
    list(TRANSFORM architectures REPLACE "^90$" "90a-real;90-virtual")
    set_target_properties(weft-llama PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  endif()
  target_compile_options(weft-llama PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda>)
  target_link_libraries(weft-llama PRIVATE CUDA::cudart_static)
else()
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
endif()

add_executable(weft-custom-kernel custom_kernel.cu)
add_executable(weft-engine engine.cpp)
foreach(example weft-custom-kernel weft-engine)
  weft_set_build_options(${example})
  target_link_libraries(${example} PRIVATE weft::weft MPI::MPI_CXX)
endforeach()
if(WEFT_WITH_CUDA)
  target_compile_definitions(weft-engine PRIVATE ENGINE_WITH_CUDA)
  target_link_libraries(weft-engine PRIVATE CUDA::cudart_static)
else()
  set_source_files_properties(custom_kernel.cu PROPERTIES LANGUAGE CXX)
endif()

add_executable(weft-mlp mlp.cpp)
weft_set_build_options(weft-mlp)
target_link_libraries(weft-mlp PRIVATE weft::weft)

add_executable(weft-lora lora.cpp)
weft_set_build_options(weft-lora)
target_link_libraries(weft-lora PRIVATE weft_tools_common)
