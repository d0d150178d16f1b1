cmake_minimum_required(VERSION 3.25)
project(ragtile_example LANGUAGES C CXX)

find_package(ragtile REQUIRED)

add_executable(quantize quantize.c)
target_link_libraries(quantize PRIVATE ragtile::ragtile)

add_executable(expert_layer expert_layer.c)
target_link_libraries(expert_layer PRIVATE ragtile::ragtile)

add_executable(grouped_gemm grouped_gemm.cpp)
target_link_libraries(grouped_gemm PRIVATE ragtile::ragtile)

# ragtile needs no CUDA toolkit from its callers. This example uses it only to allocate.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(grouped_gemm PRIVATE WITH_CUDA)
  target_link_libraries(grouped_gemm PRIVATE CUDA::cudart_static)
endif()
