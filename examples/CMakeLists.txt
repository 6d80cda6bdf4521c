# Builds within kvferry's tree, and on its own against an installed kvferry.
cmake_minimum_required(VERSION 3.25)
project(kvferry_example LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(kvferry REQUIRED)
  enable_testing()
endif()

add_executable(transfer transfer.cpp)
target_link_libraries(transfer PRIVATE kvferry::kvferry)
add_test(NAME example.transfer COMMAND transfer)
