find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE
  layer.cpp module.cpp tensors.cpp training.cpp)
target_link_libraries(_native PRIVATE ragtile_core)
# Keeps the static CUDA runtime from meeting PyTorch's.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native LIBRARY DESTINATION ragtile COMPONENT python)
