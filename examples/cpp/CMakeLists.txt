add_executable(char_lm char_lm.cpp text.cpp)
target_link_libraries(char_lm PRIVATE torchqrnn::torchqrnn)

add_executable(run_package run_package.cpp)
target_link_libraries(run_package PRIVATE torchqrnn::torchqrnn)

# Their time goes into the library, so a quicker build costs nothing.
target_compile_options(char_lm PRIVATE -O0)
target_compile_options(run_package PRIVATE -O0)
