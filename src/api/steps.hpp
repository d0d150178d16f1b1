// The steps from which the Python package builds its backward pass. They are not part of the C
// interface, and trust their caller for shapes and dense rows.
#pragma once

#include <ragtile/ragtile.hpp>

namespace ragtile::steps {

// `rows` is contiguous int32 [T, k]: the row of each slot, or -1. `weights` may be absent.
struct Routing {
  Tensor rows;
  Tensor weights;
};

void sort(const Tensor& ids, const Tensor& ends, const Tensor& rows, void* stream);

// With `out_scales`, `out` is block FP8.
void scatter(const Tensor& tokens, const Routing& routing, const Tensor& out,
             const Tensor& out_scales, void* stream);

void combine(const Tensor& rows, const Routing& routing, const Tensor& out, void* stream);

void slot_products(const Tensor& tokens, const Tensor& rows, const Routing& routing,
                   const Tensor& out, void* stream);

// With `dy`, `out` gets the gradient of `both`, and without it the gated values.
void gate(const Tensor& both, const Tensor& dy, const ragtile_gating& gating, const Tensor& out,
          void* stream);

// For a GPU; see plan::Guard.
void guard(const Tensor& sample_now, const Tensor& sample_then, const Tensor& numbers,
           const Tensor& out, void* stream);

}  // namespace ragtile::steps
