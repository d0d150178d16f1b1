cmake_minimum_required(VERSION 3.25)
project(ragtile_example LANGUAGES C CXX)

find_package(ragtile REQUIRED)

add_executable(quantize quantize.c)
target_link_libraries(quantize PRIVATE ragtile::ragtile)

add_executable(expert_layer expert_layer.c)
target_link_libraries(expert_layer PRIVATE ragtile::ragtile)

# ragtile needs no CUDA toolkit from its callers. These examples use it only to allocate.
find_package(CUDAToolkit QUIET)
foreach(example grouped_gemm layer_times)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE ragtile::ragtile)
  if(CUDAToolkit_FOUND)
    target_compile_definitions(${example} PRIVATE WITH_CUDA)
    target_link_libraries(${example} PRIVATE CUDA::cudart_static)
  endif()
endforeach()
