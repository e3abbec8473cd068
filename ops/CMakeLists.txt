weft_add_module(ops USES comm LIBRARIES OpenBLAS::OpenBLAS CUDA_LIBRARIES CUDA::cublasLt)
