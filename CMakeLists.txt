cmake_minimum_required(VERSION 3.25)
project(torchqrnn VERSION 0.4.0 LANGUAGES CXX)

set(TORCHQRNN_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON or OFF")
set(TORCHQRNN_TORCH_ROOT "" CACHE PATH "LibTorch's folder; by default that of Python's torch")
option(TORCHQRNN_PYTHON "Build the Python extension, and install in the package's layout" OFF)
option(TORCHQRNN_WHEEL "Find torch beside the installed package, not where it is now" OFF)
option(TORCHQRNN_TESTS "Build the C++ tests" OFF)
option(TORCHQRNN_EXAMPLES "Build the C++ examples" OFF)
option(TORCHQRNN_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "torchqrnn needs GCC 11 or newer, got ${CMAKE_CXX_COMPILER_VERSION}. Set CXX to one.")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER "${CCACHE}")
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(TORCHQRNN_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-fno-omit-frame-pointer>")
  # GCC 13 misaligns AVX-512 variables in the frames that this check moves to the heap.
  add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:--param=asan-use-after-return=0>")
  add_link_options(${sanitizers})
endif()

if(NOT TORCHQRNN_TORCH_ROOT AND TORCH_INSTALL_PREFIX)
  # A parent project has called find_package(Torch).
  set(TORCHQRNN_TORCH_ROOT "${TORCH_INSTALL_PREFIX}")
elseif(NOT TORCHQRNN_TORCH_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE TORCHQRNN_TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
include(cmake/FindLibTorch.cmake)
include(cmake/Cuda.cmake)
# A parent's standard would contradict the flag that the kernels get.
unset(CMAKE_CUDA_STANDARD)
# Torch's own CUDA libraries must win over the toolkit's.
set(CMAKE_BUILD_RPATH ${LibTorch_NVIDIA_LIBRARY_DIRS})

add_subdirectory(csrc)
if(TORCHQRNN_EXAMPLES)
  add_subdirectory(examples/cpp)
endif()
if(TORCHQRNN_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

include(CMakePackageConfigHelpers)
set(config_dir lib/cmake/torchqrnn)
configure_package_config_file(cmake/torchqrnnConfig.cmake.in torchqrnnConfig.cmake
                              INSTALL_DESTINATION ${config_dir})
write_basic_package_version_file(torchqrnnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT torchqrnnTargets NAMESPACE torchqrnn:: DESTINATION ${config_dir})
install(FILES cmake/FindLibTorch.cmake "${PROJECT_BINARY_DIR}/torchqrnnConfig.cmake"
              "${PROJECT_BINARY_DIR}/torchqrnnConfigVersion.cmake" DESTINATION ${config_dir})
