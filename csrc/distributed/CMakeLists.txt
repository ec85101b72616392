# Process groups and gradient averaging. It needs nothing of the layers.
add_library(torchqrnn_distributed SHARED
  collectives.cpp distributed.cpp gloo_backend.cpp process_group.cpp)
set_target_properties(torchqrnn_distributed PROPERTIES UNITY_BUILD ON EXPORT_NAME distributed)
target_include_directories(torchqrnn_distributed PRIVATE ..
  PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/../include>" "$<INSTALL_INTERFACE:include>")
target_link_libraries(torchqrnn_distributed PUBLIC torchqrnn::torch)

# See gloo_backend.cpp.
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT "empty/gloo/${header}.h" CONTENT "\n")
endforeach()
target_include_directories(torchqrnn_distributed SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/empty")
target_compile_definitions(torchqrnn_distributed PRIVATE USE_C10D_GLOO)
set(TORCHQRNN_BACKENDS gloo PARENT_SCOPE)

# The header of the NCCL that torch loads must win over any other, in the search and when compiling.
find_path(NCCL_INCLUDE_DIR nccl.h PATHS "${TORCHQRNN_TORCH_ROOT}/../nvidia/nccl/include"
          "${TORCHQRNN_TORCH_ROOT}/include" NO_DEFAULT_PATH)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} NO_CMAKE_PATH)
if(TORCHQRNN_WITH_CUDA AND NCCL_INCLUDE_DIR)
  set(TORCHQRNN_BACKENDS "gloo nccl" PARENT_SCOPE)
  target_sources(torchqrnn_distributed PRIVATE nccl_backend.cpp)
  file(CONFIGURE OUTPUT nccl/nccl.h
       CONTENT "#pragma GCC system_header\n#include \"${NCCL_INCLUDE_DIR}/nccl.h\"\n")
  target_include_directories(torchqrnn_distributed BEFORE PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/nccl")
  target_include_directories(torchqrnn_distributed SYSTEM BEFORE PRIVATE "${NCCL_INCLUDE_DIR}")
  target_compile_definitions(torchqrnn_distributed PRIVATE USE_C10D_NCCL)
  target_link_libraries(torchqrnn_distributed PRIVATE CUDA::cudart
    "${TORCHQRNN_TORCH_ROOT}/lib/libtorch_cuda.so" "${TORCHQRNN_TORCH_ROOT}/lib/libc10_cuda.so")
endif()
