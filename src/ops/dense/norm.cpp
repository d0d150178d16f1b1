#include "ops/dense/norm.hpp"

namespace ragtile {

NormArgument::NormArgument(const ragtile_norm& given, const Argument& x)
    : weight(given.weight, "norm.weight"),
      residual(given.residual, "norm.residual"),
      sum(given.sum, "norm.sum"),
      norm{weight.view(), residual.view(), sum.view(), given.eps} {
  require(norm.residual.present() == norm.sum.present(),
          "only one of norm.residual and norm.sum is given; both must be, or neither");
  if (!norm.present()) {
    require(!norm.residual.present(), "norm.residual is given, but norm.weight is not");
    return;
  }
  x.require_dtype({RAGTILE_DTYPE_BFLOAT16});
  require(x.view().columns <= RAGTILE_MAX_NORM_COLUMNS, x, " has ", x.view().columns,
          " columns; the limit for a norm is ", RAGTILE_MAX_NORM_COLUMNS);
  weight.require_float();
  weight.require_same_device(x);
  weight.require_axes({{"K", x.view().columns}});
  require(is_finite(given.eps) && given.eps >= 0, "norm.eps is ", given.eps,
          "; it must be finite and not negative");
  if (!norm.residual.present()) return;
  for (const Argument* rows : {&residual, &sum}) {
    rows->require_dtype({RAGTILE_DTYPE_BFLOAT16});
    rows->require_same_device(x);
    rows->require_shape(x.shape(), "the shape of the rows");
  }
  sum.require_writable({&x, &weight, &residual});
}

}  // namespace ragtile
