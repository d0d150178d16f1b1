# Finds nvcc and sets the flags for all targets. Sets RAGTILE_HAS_CUDA.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# The two float flags let loops vectorize and fuse; neither changes a result that the formats define.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CXX>:-fno-trapping-math;-ffp-contract=fast>")
if(RAGTILE_STRICT)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>")
endif()

set(RAGTILE_HAS_CUDA ${RAGTILE_CUDA})
if(RAGTILE_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(RAGTILE_HAS_CUDA OFF)
    message(WARNING "nvcc was not found, so ragtile is built for the CPU only.")
  endif()
endif()
if(NOT RAGTILE_HAS_CUDA)
  return()
endif()

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# This links nvcc's own runtime. FindCUDAToolkit can pick another toolkit's from /usr/local/lib.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake 3.25.1 does not know this flag
set(CMAKE_CUDA_EXTENSIONS OFF)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "ragtile needs nvcc 12.8 or later, and found ${CMAKE_CUDA_COMPILER_VERSION}. "
                      "Set RAGTILE_CUDA=OFF to build for the CPU only.")
endif()

include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)

if(RAGTILE_STRICT)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;-Xcompiler=-Wall,-Werror>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CURRENT_LIST_DIR}/strict-nvcc)
endif()
