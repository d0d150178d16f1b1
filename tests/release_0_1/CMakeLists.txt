# A C program that was written for release 0.1 compiles and runs unchanged.
cmake_minimum_required(VERSION 3.25)
project(caller LANGUAGES C)

find_package(ragtile REQUIRED)
add_executable(caller caller.c)
target_compile_options(caller PRIVATE -Wall -Werror)
target_link_libraries(caller PRIVATE ragtile::ragtile m)
