# Defines torchqrnn::torch from the folder TORCHQRNN_TORCH_ROOT, which holds include/ and lib/.
#
# find_package(Torch) is not used: with a CUDA wheel it fails on any machine without a toolkit.
# Installed with the library, so that its users need no toolkit either.

set(LibTorch_FOUND FALSE)
set(_version_header "${TORCHQRNN_TORCH_ROOT}/include/torch/headeronly/version.h")
if(NOT EXISTS "${_version_header}")
  message(FATAL_ERROR "No LibTorch 2.11 or newer in '${TORCHQRNN_TORCH_ROOT}'. "
                      "Set TORCHQRNN_TORCH_ROOT to the folder that holds its include/ and lib/.")
endif()
file(READ "${_version_header}" _version_text)
string(REGEX MATCH "TORCH_VERSION[ \\\n]+\"([0-9]+\\.[0-9]+\\.[0-9]+)" _ "${_version_text}")
set(LibTorch_VERSION "${CMAKE_MATCH_1}")
set(LibTorch_FOUND TRUE)

# A wheel keeps the CUDA libraries that it was built for beside itself.
file(GLOB LibTorch_NVIDIA_LIBRARY_DIRS "${TORCHQRNN_TORCH_ROOT}/../nvidia/*/lib")

if(NOT TARGET torchqrnn::torch)
  add_library(torchqrnn::torch INTERFACE IMPORTED)
  target_include_directories(torchqrnn::torch INTERFACE
    "${TORCHQRNN_TORCH_ROOT}/include" "${TORCHQRNN_TORCH_ROOT}/include/torch/csrc/api/include")
  target_compile_features(torchqrnn::torch INTERFACE cxx_std_20)
  target_compile_definitions(torchqrnn::torch INTERFACE USE_DISTRIBUTED)
  # libtorch.so exports a std::filesystem::remove_all that crashes, so the real one must come first.
  target_link_libraries(torchqrnn::torch INTERFACE stdc++)
  foreach(_name torch torch_cpu c10)
    target_link_libraries(torchqrnn::torch INTERFACE "${TORCHQRNN_TORCH_ROOT}/lib/lib${_name}.so")
  endforeach()
  # Inline code in torch's headers, such as its data_parallel, calls into these. Our own libraries
  # leave them out when built without CUDA, so that they also load beside a CPU torch.
  if(EXISTS "${TORCHQRNN_TORCH_ROOT}/lib/libtorch_cuda.so")
    foreach(_name torch_cuda c10_cuda)
      target_link_libraries(torchqrnn::torch INTERFACE
        "$<$<NOT:$<BOOL:$<TARGET_PROPERTY:TORCHQRNN_CPU_ONLY>>>:${TORCHQRNN_TORCH_ROOT}/lib/lib${_name}.so>")
    endforeach()
  endif()
  # Kernels register themselves on loading, so a library can matter without lending a symbol.
  # Torch finds its own dependencies at run time; the linker need not.
  target_link_options(torchqrnn::torch INTERFACE "LINKER:--no-as-needed,--allow-shlib-undefined")
endif()

# Two torches in one program crash it. find_package(Torch) may also come later, so this waits.
function(torchqrnn_refuse_another_torch)
  if(NOT TORCH_INSTALL_PREFIX)
    return()
  endif()
  get_property(_own GLOBAL PROPERTY TORCHQRNN_TORCH_ROOT)
  file(REAL_PATH "${_own}/lib/libtorch_cpu.so" _own_library)
  file(REAL_PATH "${TORCH_INSTALL_PREFIX}/lib/libtorch_cpu.so" _other_library)
  if(NOT _own_library STREQUAL _other_library)
    message(FATAL_ERROR "torchqrnn uses the torch in ${_own}, but find_package(Torch) found "
                        "${TORCH_INSTALL_PREFIX}. Set TORCHQRNN_TORCH_ROOT or Torch_DIR to match.")
  endif()
endfunction()
set_property(GLOBAL PROPERTY TORCHQRNN_TORCH_ROOT "${TORCHQRNN_TORCH_ROOT}")
cmake_language(DEFER CALL torchqrnn_refuse_another_torch)
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL torchqrnn_refuse_another_torch)
