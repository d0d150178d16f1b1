# The two sets of GEMM kernels. Each instance gets a file of its own, so that they build in parallel.

# Adds to `instances` a file that instantiates a template of src/cuda/gemm/<set>/instance.cuh.
function(add_instance set type)
  string(MAKE_C_IDENTIFIER "${type}" name)
  set(file ${PROJECT_BINARY_DIR}/generated/${set}/${name}.cu)
  file(CONFIGURE OUTPUT ${file} CONTENT [[
#include "cuda/gemm/@set@/instance.cuh"
namespace ragtile::gpu::@set@ {
using namespace formats;
template struct @type@;
}
]] @ONLY)
  set(instances ${instances} ${file} PARENT_SCOPE)
endfunction()

# The further arguments are the instances that the table of formats does not give.
function(add_gemm_kernels name set architectures)
  list(LENGTH architectures count)
  set_property(SOURCE src/cuda/gemm/dispatch.cpp src/cuda/runtime/device.cpp APPEND PROPERTY
    COMPILE_DEFINITIONS RAGTILE_${name}_ARCHITECTURES=${count})
  if(NOT architectures)
    return()
  endif()
  list(TRANSFORM format_pairs REPLACE "(.+)" "Kernels<\\1>")
  list(FILTER format_pairs EXCLUDE REGEX 128x128)  # the kernels of fp8_1x128 serve it too
  foreach(type IN LISTS format_pairs ARGN)
    add_instance(${set} ${type})
  endforeach()
  file(GLOB_RECURSE other_kernels CONFIGURE_DEPENDS src/cuda/gemm/${set}/*.cu)
  add_library(ragtile_${set} OBJECT ${instances} ${other_kernels})
  target_include_directories(ragtile_${set} PRIVATE ${ragtile_includes})
  set_target_properties(ragtile_${set} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  file(GLOB host_code CONFIGURE_DEPENDS src/cuda/gemm/${set}/*.cpp)
  target_sources(ragtile_core PRIVATE $<TARGET_OBJECTS:ragtile_${set}> ${host_code})
endfunction()

add_gemm_kernels(HOPPER sm90 "${hopper_architectures}"
  BlockFp8Kernel<Narrow,MGrouped> BlockFp8Kernel<Wide,MGrouped> BlockFp8Kernel<Paired,MGrouped>
  BlockFp8Kernel<Wide,KGrouped> BlockFp8Kernel<Paired,KGrouped>
  BlockFp8LayerKernels<Wide> BlockFp8LayerKernels<Paired>)
add_gemm_kernels(PORTABLE sm80 "${portable_architectures}" WgradKernel<Short>)
