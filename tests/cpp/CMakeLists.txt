find_package(GTest QUIET)
if(NOT GTest_FOUND)
  set(GOOGLETEST_URL https://github.com/google/googletest/archive/refs/tags/release-1.12.1.tar.gz
      CACHE STRING "Where to get GoogleTest's source, if it is not installed")
  message(NOTICE "torchqrnn: GoogleTest is not installed, so it is fetched from ${GOOGLETEST_URL}")
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  include(FetchContent)
  FetchContent_Declare(googletest URL "${GOOGLETEST_URL}" SYSTEM
    URL_HASH SHA256=81964fe578e9bd7c94dfdb09c8e4d6e6759e19967e397dbea48d1c10e45d0df2)
  FetchContent_MakeAvailable(googletest)
endif()

# Tests spend their time compiling, not running.
add_compile_options(-O0)

add_executable(torchqrnn_tests
  checkpoint_test.cpp data_parallel_test.cpp launch_plan_test.cpp lstm_interface_test.cpp
  modules_test.cpp operators_test.cpp options_test.cpp paths_test.cpp pipeline_test.cpp
  quasi_test.cpp)
set_target_properties(torchqrnn_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(torchqrnn_tests PRIVATE "${PROJECT_SOURCE_DIR}/csrc")
target_link_libraries(torchqrnn_tests PRIVATE torchqrnn GTest::gtest_main)
if(TORCHQRNN_WITH_CUDA)
  target_compile_definitions(torchqrnn_tests PRIVATE TORCHQRNN_WITH_CUDA)
  target_link_libraries(torchqrnn_tests PRIVATE CUDA::cudart)
endif()
add_test(NAME torchqrnn_tests COMMAND torchqrnn_tests)

# The Python tests start these.
add_executable(distributed_worker
  distributed/ddp.cpp distributed/ddp_modes.cpp distributed/main.cpp distributed/sequences.cpp)
set_target_properties(distributed_worker PROPERTIES UNITY_BUILD ON)
target_link_libraries(distributed_worker PRIVATE torchqrnn)
foreach(program parity released_program)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE torchqrnn)
endforeach()

# `make fuzz` links it with libFuzzer. Here it is compiled, so that it is linted and kept working.
add_library(fuzz_checkpoint OBJECT fuzz_checkpoint.cpp)
target_include_directories(fuzz_checkpoint PRIVATE "${PROJECT_SOURCE_DIR}/csrc")
target_link_libraries(fuzz_checkpoint PRIVATE torchqrnn)

# Each C++ sample of the manual becomes a block of one program.
file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/docs/*.md")
set(samples "")
foreach(page IN ITEMS "${PROJECT_SOURCE_DIR}/README.md" ${pages})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${page}")
  file(READ "${page}" text)
  while(text MATCHES "```cpp\n([^`]*)```(.*)")
    set(text "${CMAKE_MATCH_2}")
    string(REGEX REPLACE "#include [^\n]*\n" "" body "${CMAKE_MATCH_1}")
    string(APPEND samples "{\n${body}}\n++samples;\n")
  endwhile()
endforeach()
configure_file(doc_samples.cpp.in doc_samples.cpp @ONLY)
add_executable(doc_samples "${CMAKE_CURRENT_BINARY_DIR}/doc_samples.cpp")
target_link_libraries(doc_samples PRIVATE torchqrnn)
