find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE
  dense.cpp expert_cache.cpp gemm.cpp layer.cpp layer_checks.cpp limits.cpp module.cpp operands.cpp
  quantize.cpp tables.cpp tensors.cpp training.cpp)
target_include_directories(_native SYSTEM PRIVATE ${PROJECT_SOURCE_DIR}/third_party)
target_link_libraries(_native PRIVATE ragtile_core)
# Keeps the static CUDA runtime from meeting PyTorch's.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

nanobind_add_stub(_native_stub
  MODULE _native OUTPUT _native.pyi PYTHON_PATH $<TARGET_FILE_DIR:_native> DEPENDS _native)

install(TARGETS _native LIBRARY DESTINATION ragtile COMPONENT python)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_native.pyi DESTINATION ragtile COMPONENT python)
