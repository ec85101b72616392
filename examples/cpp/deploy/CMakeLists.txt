# A project of its own, which finds an installed torchqrnn. docs/deployment.md has the commands.
cmake_minimum_required(VERSION 3.25)
project(forecast LANGUAGES CXX)

find_package(torchqrnn REQUIRED)
add_executable(forecast forecast.cpp)
target_link_libraries(forecast PRIVATE torchqrnn::torchqrnn)
