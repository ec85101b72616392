add_executable(char_lm char_lm.cpp text.cpp)
add_executable(run_package run_package.cpp)
add_executable(stream_scripted stream_scripted.cpp)

foreach(example char_lm run_package stream_scripted)
  target_link_libraries(${example} PRIVATE torchqrnn::torchqrnn)
  # Their time goes into the library, so a quicker build costs nothing.
  target_compile_options(${example} PRIVATE -O0)
endforeach()
