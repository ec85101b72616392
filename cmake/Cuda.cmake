# Decides whether to build the CUDA kernels, and for which architectures.
# Sets TORCHQRNN_WITH_CUDA and, if it is true, enables the language.

set(TORCHQRNN_WITH_CUDA FALSE)

macro(torchqrnn_without_cuda reason)
  if(TORCHQRNN_CUDA STREQUAL "ON")
    message(FATAL_ERROR "torchqrnn: CUDA was asked for, but ${reason}.")
  endif()
  message(NOTICE "torchqrnn: building for the CPU only, because ${reason}.")
  return()
endmacro()

if(NOT TORCHQRNN_CUDA)
  torchqrnn_without_cuda("TORCHQRNN_CUDA is off")
endif()
if(NOT EXISTS "${TORCHQRNN_TORCH_ROOT}/lib/libtorch_cuda.so")
  torchqrnn_without_cuda("this torch has no CUDA")
endif()
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  torchqrnn_without_cuda("no CUDA toolkit was found (nvcc is not on PATH or in CUDA_HOME)")
endif()
execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_banner)
string(REGEX MATCH "release (([0-9]+)\\.[0-9]+)" _ "${nvcc_banner}")
set(nvcc_version "${CMAKE_MATCH_1}")
set(nvcc_major "${CMAKE_MATCH_2}")
# `make test-oldest` empties this, since it runs nothing.
if(NOT DEFINED TORCHQRNN_TORCH_CUDART)
  file(STRINGS "${TORCHQRNN_TORCH_ROOT}/lib/libc10_cuda.so" TORCHQRNN_TORCH_CUDART
       REGEX "^libcudart.*\\.so\\.[0-9]+$" LIMIT_COUNT 1)
endif()
if(TORCHQRNN_TORCH_CUDART AND NOT TORCHQRNN_TORCH_CUDART MATCHES "\\.${nvcc_major}$")
  torchqrnn_without_cuda("torch needs ${TORCHQRNN_TORCH_CUDART} and nvcc is from CUDA ${nvcc_major}")
endif()
if(nvcc_version VERSION_LESS 12.6)
  message(FATAL_ERROR "torchqrnn needs CUDA 12.6 or newer, but ${CMAKE_CUDA_COMPILER} is from "
                      "${nvcc_version}. Set CUDA_HOME to a newer one, or TORCHQRNN_CUDA to OFF.")
endif()

include("${CMAKE_CURRENT_LIST_DIR}/Architectures.cmake")
if(NOT CMAKE_CUDA_ARCHITECTURES)
  torchqrnn_without_cuda("every visible GPU or listed architecture is too old")
endif()

# One runtime must serve torch and this library.
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
# CMake 3.25 fails on a toolkit without this library, which CUDA has dropped and we do not use.
if(CMAKE_VERSION VERSION_LESS 3.26 AND NOT TARGET CUDA::nvToolsExt)
  add_library(CUDA::nvToolsExt INTERFACE IMPORTED)
endif()
find_package(CUDAToolkit REQUIRED)
set(TORCHQRNN_WITH_CUDA TRUE)
message(STATUS "torchqrnn: CUDA ${CUDAToolkit_VERSION} for ${TORCHQRNN_CUDA_ARCHITECTURES}")
