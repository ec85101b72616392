add_library(torchqrnn SHARED)
add_library(torchqrnn::torchqrnn ALIAS torchqrnn)
target_include_directories(torchqrnn PRIVATE .
  PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>")
target_link_libraries(torchqrnn PUBLIC torchqrnn::torch)

# Small calls are bound by the host, where each call through the linker's table shows.
set_target_properties(torchqrnn PROPERTIES VISIBILITY_INLINES_HIDDEN ON)
target_compile_options(torchqrnn PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition;-fno-plt>")

# Torch's headers take most of the compile time, so each group is compiled as one unit.
set_target_properties(torchqrnn PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
function(add_source_group name)
  target_sources(torchqrnn PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${name})
endfunction()

add_source_group(sequence
  ops/common/checks.cpp ops/common/modes.cpp ops/schemas.cpp ops/sequence/arrangement.cpp
  ops/sequence/layout.cpp ops/sequence/lengths.cpp ops/sequence/packing.cpp ops/sequence/window.cpp
  ops/backend/cpu.cpp kernels/cpu/instruction_set.cpp kernels/cpu/window.cpp)
add_source_group(scan
  ops/linear.cpp ops/quantized.cpp ops/scan/decomposed.cpp ops/scan/forget_mult.cpp
  ops/scan/recurrence.cpp ops/scan/scan.cpp)
add_source_group(levels
  ops/levels/autograd.cpp ops/levels/call.cpp ops/levels/composed.cpp ops/levels/execute.cpp
  ops/levels/fused_cpu.cpp ops/levels/gemms.cpp ops/levels/operands.cpp ops/levels/plan.cpp
  ops/levels/portable.cpp)
add_source_group(stack
  ops/kind.cpp ops/legacy.cpp ops/plain.cpp ops/stack/loop.cpp
  ops/stack/operators.cpp ops/stack/pipeline.cpp ops/stack/stack.cpp)
add_source_group(nn nn/decoder.cpp nn/module.cpp nn/qrnn.cpp nn/rnn.cpp)
add_source_group(parallel
  parallel/data_parallel.cpp parallel/pieces.cpp parallel/pipeline.cpp parallel/sequence_parallel.cpp)
add_source_group(io io/checkpoint.cpp io/pickle.cpp io/state_dict_reader.cpp io/tensor_archive.cpp)
target_sources(torchqrnn PRIVATE
  kernels/cpu/layer.cpp kernels/cuda/path.cpp kernels/cuda/scan/launch_plan.cpp build_info.cpp)

# at::parallel_for is serial without OpenMP. The runtime is torch's own, found when it is loaded.
target_compile_options(torchqrnn PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fopenmp>")
target_link_options(torchqrnn PRIVATE -fopenmp)

# The linker keeps the first copy of an inline function, so the portable build must come first.
function(add_cpu_kernel capability)
  add_library(cpu_${capability} OBJECT
              kernels/cpu/gemm.cpp kernels/cpu/int8_gemm.cpp kernels/cpu/scan.cpp)
  target_include_directories(cpu_${capability} PRIVATE .)
  target_link_libraries(cpu_${capability} PRIVATE torchqrnn::torch)
  target_compile_definitions(cpu_${capability} PRIVATE
                             CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
  target_compile_options(cpu_${capability} PRIVATE -fopenmp -Wno-psabi ${ARGN})
  # With so many instances, GCC would run out of its budget and call the exponential.
  # Nor would it interleave a step's activations, each of which is one long chain.
  set_source_files_properties(kernels/cpu/scan.cpp PROPERTIES COMPILE_OPTIONS
    "$<$<CXX_COMPILER_ID:GNU>:--param=inline-unit-growth=400;-fschedule-insns;-fsched-pressure>")
  target_link_libraries(torchqrnn PRIVATE "$<BUILD_INTERFACE:$<TARGET_OBJECTS:cpu_${capability}>>")
  add_dependencies(torchqrnn cpu_${capability})
endfunction()
add_cpu_kernel(DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernel(AVX2 -mavx2 -mfma -mf16c)
  # GCC 12 warns about its own AVX-512 headers.
  add_cpu_kernel(AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c
                 "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
  target_compile_definitions(torchqrnn PRIVATE TORCHQRNN_X86)
endif()

if(TORCHQRNN_WITH_CUDA)
  function(add_cuda_kernels name)
    list(TRANSFORM ARGN PREPEND kernels/cuda/)
    add_library(${name} OBJECT ${ARGN})
    target_include_directories(${name} PRIVATE .)
    # CMake 3.25.1 does not know that nvcc has C++20.
    target_compile_options(${name} PRIVATE -std=c++20 --expt-relaxed-constexpr --threads=0 -Xfatbin=-compress-all)
    target_sources(torchqrnn PRIVATE "$<TARGET_OBJECTS:${name}>")
  endfunction()
  add_cuda_kernels(cuda_kernels
    scan/backward.cu scan/forward.cu copy/copy.cu stack/backward.cu stack/counters.cu
    stack/forward.cu stack/step.cu sum/sum.cu summary/summary.cu window/window.cu)
  # Hopper's own instructions need a target of their own, which runs on no other card.
  if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90")
    add_cuda_kernels(sm90_kernels sm90/backward.cu sm90/forward.cu sm90/tables.cu sm90/wgrad/kernel.cu)
    set_target_properties(sm90_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)
    target_compile_definitions(torchqrnn PRIVATE TORCHQRNN_WITH_SM90)
  endif()
  add_source_group(cuda
    ops/backend/cublas.cpp ops/backend/cuda.cpp ops/levels/fused.cpp
    ops/levels/fused_weight_grads.cpp ops/levels/gpu_plan.cpp ops/levels/one_launch.cpp)
  target_compile_definitions(torchqrnn PRIVATE TORCHQRNN_WITH_CUDA)
  target_link_libraries(torchqrnn PRIVATE CUDA::cudart CUDA::cublasLt
    "${TORCHQRNN_TORCH_ROOT}/lib/libtorch_cuda.so" "${TORCHQRNN_TORCH_ROOT}/lib/libc10_cuda.so")
endif()

add_subdirectory(distributed)
target_link_libraries(torchqrnn PUBLIC torchqrnn_distributed)

set_source_files_properties(build_info.cpp PROPERTIES COMPILE_DEFINITIONS
  "TORCHQRNN_VERSION=\"${PROJECT_VERSION}\";TORCHQRNN_CUDA_VERSION=\"${CUDAToolkit_VERSION}\";\
TORCHQRNN_CUDA_ARCHITECTURES=\"${TORCHQRNN_CUDA_ARCHITECTURES}\";TORCHQRNN_BACKENDS=\"${TORCHQRNN_BACKENDS}\"")

if(TORCHQRNN_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  python_add_library(_C MODULE WITH_SOABI python/module.cpp)
  target_include_directories(_C PRIVATE .)
  target_link_libraries(_C PRIVATE torchqrnn "${TORCHQRNN_TORCH_ROOT}/lib/libtorch_python.so")
  set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _C DESTINATION .)
  # Read before the library is loaded, which under another torch would fail obscurely.
  file(CONFIGURE OUTPUT _build.json CONTENT "{\"torch\": \"${LibTorch_VERSION}\", \"cuda\": \"${CUDAToolkit_VERSION}\"}\n")
  install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_build.json" DESTINATION .)
endif()

# See FindLibTorch.cmake.
foreach(target torchqrnn torchqrnn_distributed _C)
  if(TARGET ${target} AND NOT TORCHQRNN_WITH_CUDA)
    set_target_properties(${target} PROPERTIES TORCHQRNN_CPU_ONLY TRUE)
  endif()
endforeach()

if(TORCHQRNN_WHEEL)
  set(runtime_path "$ORIGIN/../../torch/lib")
  foreach(directory IN LISTS LibTorch_NVIDIA_LIBRARY_DIRS)
    cmake_path(RELATIVE_PATH directory BASE_DIRECTORY "${TORCHQRNN_TORCH_ROOT}")
    list(APPEND runtime_path "$ORIGIN/../${directory}")
  endforeach()
else()
  set(runtime_path "${TORCHQRNN_TORCH_ROOT}/lib" ${LibTorch_NVIDIA_LIBRARY_DIRS} ${CUDAToolkit_LIBRARY_DIR})
endif()
set_target_properties(torchqrnn torchqrnn_distributed PROPERTIES INSTALL_RPATH "$ORIGIN;${runtime_path}")
install(TARGETS torchqrnn torchqrnn_distributed EXPORT torchqrnnTargets LIBRARY DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)
