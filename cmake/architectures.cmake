# From RAGTILE_CUDA_ARCHITECTURES, chooses what each set of kernels is compiled for, and lists the
# GPUs that the build serves.
if(RAGTILE_CUDA_ARCHITECTURES STREQUAL "native")
  if(NOT CMAKE_CUDA_ARCHITECTURES_NATIVE MATCHES "^[0-9]")
    message(FATAL_ERROR "RAGTILE_CUDA_ARCHITECTURES is native, but this machine has no usable GPU.")
  endif()
  set(RAGTILE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
endif()
foreach(architecture IN LISTS RAGTILE_CUDA_ARCHITECTURES)
  if(NOT architecture MATCHES "^([89]|[1-9][0-9])[0-9][af]?(-real|-virtual)?$")
    message(FATAL_ERROR "RAGTILE_CUDA_ARCHITECTURES has ${architecture}; it must be native, or a "
                        "list of architectures from 80 on, such as 80-real;120.")
  endif()
endforeach()
set(CMAKE_CUDA_ARCHITECTURES ${RAGTILE_CUDA_ARCHITECTURES})

# Hopper has GEMM kernels of its own, so the portable ones need only its PTX, for later GPUs.
if(RAGTILE_CUDA_ARCHITECTURES MATCHES "(^|;)90")
  set(hopper_architectures 90a-real)
endif()
set(portable_architectures ${RAGTILE_CUDA_ARCHITECTURES})
list(FILTER portable_architectures EXCLUDE REGEX "^90(a|-real)")
list(TRANSFORM portable_architectures REPLACE "^90$" 90-virtual)

# Joins the numbers in RAGTILE_CUDA_ARCHITECTURES, without those whose ending matches the optional
# pattern.
function(list_architectures result separator)
  set(chosen ${RAGTILE_CUDA_ARCHITECTURES})
  if(ARGN)
    list(FILTER chosen EXCLUDE REGEX "(${ARGN})$")
  endif()
  string(REGEX MATCHALL "[0-9]+" numbers "${chosen}")
  list(JOIN numbers "${separator}" numbers)
  set(${result} "${numbers}" PARENT_SCOPE)
endfunction()

list_architectures(built_architectures " ")
# With an f, as in 100f, even PTX runs on no later generation, so it counts as machine code. With an
# a, either runs on that architecture alone.
list_architectures(exact_architectures "," "[0-9f](-real|-virtual)?")
list_architectures(real_architectures "," "[0-9]-virtual|a(-real|-virtual)?")
list_architectures(virtual_architectures "," "-real|[af]|[af]-virtual")
