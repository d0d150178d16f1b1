// Each of these adds the functions of one file to the module.
#pragma once

#include <nanobind/nanobind.h>

namespace ragtile::binding {

void define_dense(nanobind::module_& module);
void define_expert_cache(nanobind::module_& module);
void define_gemm(nanobind::module_& module);
void define_layer(nanobind::module_& module);
void define_layer_checks(nanobind::module_& module);
void define_limits(nanobind::module_& module);
void define_operands(nanobind::module_& module);
void define_quantize(nanobind::module_& module);
void define_tables(nanobind::module_& module);
void define_training(nanobind::module_& module);

}  // namespace ragtile::binding
