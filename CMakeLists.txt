cmake_minimum_required(VERSION 3.25)
project(ragtile VERSION 0.1.0 LANGUAGES CXX)

set(RAGTILE_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO (if nvcc is found)")
set(RAGTILE_CUDA_ARCHITECTURES "80-real;89-real;90-real;100-real;120" CACHE STRING
    "Where the quantizers run. The GEMM is always built for sm_90a.")
option(RAGTILE_TESTS "Build the C++ tests" OFF)
option(RAGTILE_STRICT "Fail on warnings, register spills and serialized wgmma" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
include(cmake/toolchain.cmake)
include(GNUInstallDirs)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# Everything behind the C interface. The shared library, the Python module and the tests link it.
add_library(ragtile_core STATIC
  src/api/api.cpp
  src/api/moe.cpp
  src/api/steps.cpp
  src/cpu/bias_gradient.cpp
  src/cpu/both_ways.cpp
  src/cpu/dequantize.cpp
  src/cpu/gemm.cpp
  src/cpu/instruction_set.cpp
  src/cpu/quantize.cpp
  src/cpu/steps.cpp
  src/plan/arguments.cpp
  src/plan/check_gemm.cpp
  src/plan/check_layer.cpp
  src/plan/check_quantize.cpp
  src/plan/check_training.cpp
  src/plan/layer.cpp)
target_include_directories(ragtile_core PUBLIC include src)
target_link_libraries(ragtile_core PUBLIC OpenMP::OpenMP_CXX)

if(RAGTILE_HAS_CUDA)
  add_library(ragtile_hopper OBJECT
    src/cuda/gemm/gated.cu
    src/cuda/gemm/mxfp4.cu
    src/cuda/gemm/mxfp8.cu
    src/cuda/gemm/narrow.cu
    src/cuda/gemm/nvfp4.cu
    src/cuda/gemm/paired.cu
    src/cuda/gemm/paired_gradient.cu
    src/cuda/gemm/wide.cu
    src/cuda/gemm/wide_gradient.cu
    src/cuda/moe/sort.cu)
  target_include_directories(ragtile_hopper PRIVATE include src)
  set_target_properties(ragtile_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_sources(ragtile_core PRIVATE
    $<TARGET_OBJECTS:ragtile_hopper>
    src/cuda/gemm/bias_gradient.cu
    src/cuda/gemm/parameters.cpp
    src/cuda/gemm/run.cpp
    src/cuda/moe/steps.cu
    src/cuda/quantize/both_ways.cu
    src/cuda/quantize/dequantize.cu
    src/cuda/quantize/global_scale.cu
    src/cuda/quantize/guard.cu
    src/cuda/quantize/quantize.cu
    src/cuda/runtime/context.cpp
    src/cuda/runtime/counters.cpp
    src/cuda/runtime/driver.cpp
    src/cuda/runtime/launch.cpp)
  target_link_libraries(ragtile_core PUBLIC CUDA::cudart_static)
  if(RAGTILE_STRICT)
    target_compile_options(ragtile_core PRIVATE
      $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-double-precision-use>)
  endif()
  string(REGEX MATCHALL "[0-9]+" built_architectures "${RAGTILE_CUDA_ARCHITECTURES}")
  list(JOIN built_architectures " " built_architectures)
else()
  target_sources(ragtile_core PRIVATE src/cuda/absent.cpp)
endif()
set_property(SOURCE src/api/api.cpp PROPERTY COMPILE_DEFINITIONS
  RAGTILE_VERSION="${PROJECT_VERSION}" RAGTILE_CUDA_ARCHITECTURES="${built_architectures}")

include(cmake/library.cmake)
if(SKBUILD)
  add_subdirectory(python/binding)
endif()

if(RAGTILE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
