#pragma once

#include <nanobind/nanobind.h>

namespace ragtile::binding {

void define_training(nanobind::module_& module);
void define_layer(nanobind::module_& module);

}  // namespace ragtile::binding
