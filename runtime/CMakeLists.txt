weft_add_module(runtime
  LIBRARIES Threads::Threads fmt::fmt nlohmann_json::nlohmann_json
  CUDA_LIBRARIES CUDA::cudart_static)
