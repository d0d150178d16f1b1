cmake_minimum_required(VERSION 3.25)
project(ragtile VERSION 0.3.0 LANGUAGES CXX)

set(RAGTILE_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO (if nvcc is found)")
set(RAGTILE_CUDA_ARCHITECTURES "80-real;86-real;89-real;90-real;100;120" CACHE STRING
    "The GPUs to build for, as in CMAKE_CUDA_ARCHITECTURES, or native for those of this machine")
option(RAGTILE_TESTS "Build the C++ tests" OFF)
option(RAGTILE_STRICT "Fail on warnings, register spills and serialized wgmma" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
include(cmake/toolchain.cmake)
include(cmake/formats.cmake)
include(GNUInstallDirs)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# Everything behind the C interface. The shared library, the Python module and the tests link it.
add_library(ragtile_core STATIC
  src/api/api.cpp
  src/api/dense.cpp
  src/api/expert_cache.cpp
  src/api/internal.cpp
  src/api/moe.cpp
  src/core/overlap.cpp
  src/cpu/bias_gradient.cpp
  src/cpu/both_ways.cpp
  src/cpu/choice.cpp
  src/cpu/dequantize.cpp
  src/cpu/expert_cache.cpp
  src/cpu/gemm/avx2.cpp
  src/cpu/gemm/avx512.cpp
  src/cpu/gemm/avx512_bf16.cpp
  src/cpu/gemm/baseline.cpp
  src/cpu/gemm/gemm.cpp
  src/cpu/instruction_set.cpp
  src/cpu/low_rank.cpp
  src/cpu/normalize.cpp
  src/cpu/quantize.cpp
  src/cpu/row_ops.cpp
  src/ops/arguments.cpp
  src/ops/cache/pool.cpp
  src/ops/cache/record.cpp
  src/ops/dense/linear_plan.cpp
  src/ops/dense/norm.cpp
  src/ops/dense/route_plan.cpp
  src/ops/gemm.cpp
  src/ops/gemm_pairs.cpp
  src/ops/limits.cpp
  src/ops/moe/backward.cpp
  src/ops/moe/backward_plan.cpp
  src/ops/moe/batched_plan.cpp
  src/ops/moe/experts.cpp
  src/ops/moe/grouped_products.cpp
  src/ops/moe/layer.cpp
  src/ops/moe/low_rank.cpp
  src/ops/moe/masked_plan.cpp
  src/ops/moe/plan.cpp
  src/ops/moe/streaming_plan.cpp
  src/ops/quantize.cpp
  src/ops/training.cpp)
set(ragtile_includes include src ${PROJECT_BINARY_DIR}/generated)
target_include_directories(ragtile_core PUBLIC ${ragtile_includes})
target_link_libraries(ragtile_core PUBLIC OpenMP::OpenMP_CXX)

if(RAGTILE_HAS_CUDA)
  include(cmake/gemm_kernels.cmake)
  target_sources(ragtile_core PRIVATE
    src/cuda/cache/device.cpp
    src/cuda/cache/kernels.cu
    src/cuda/dense/normalize.cu
    src/cuda/dense/route.cu
    src/cuda/dense/route_few.cu
    src/cuda/gemm/dispatch.cpp
    src/cuda/moe/low_rank.cu
    src/cuda/moe/row_ops.cu
    src/cuda/moe/sort.cu
    src/cuda/quantize/dequantize.cu
    src/cuda/quantize/global_scale.cu
    src/cuda/quantize/quantize.cu
    src/cuda/runtime/context.cpp
    src/cuda/runtime/counters.cpp
    src/cuda/runtime/device.cpp
    src/cuda/runtime/driver.cpp
    src/cuda/runtime/launch.cpp
    src/cuda/training/activation_gradient.cu
    src/cuda/training/bias_gradient.cu
    src/cuda/training/both_ways.cu
    src/cuda/training/refresh.cu
    src/cuda/training/transpose.cu)
  target_compile_definitions(ragtile_core PUBLIC RAGTILE_HAS_CUDA)
  target_include_directories(ragtile_core SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  if(RAGTILE_STRICT)
    target_compile_options(ragtile_core PRIVATE
      $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-double-precision-use>)
  endif()
endif()
set_property(SOURCE src/api/api.cpp src/cuda/runtime/device.cpp APPEND PROPERTY COMPILE_DEFINITIONS
  RAGTILE_VERSION="${PROJECT_VERSION}" RAGTILE_CUDA_ARCHITECTURES="${built_architectures}"
  RAGTILE_EXACT_ARCHITECTURES=${exact_architectures}
  RAGTILE_REAL_ARCHITECTURES=${real_architectures}
  RAGTILE_VIRTUAL_ARCHITECTURES=${virtual_architectures})

include(cmake/library.cmake)
if(SKBUILD)
  add_subdirectory(python/binding)
endif()

if(RAGTILE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
