// Each patch of 128 by 128 is read into cache once, and quantized from there in both directions.
#include <vector>

#include "cpu/chunk_quantizer.hpp"
#include "cpu/decode.hpp"
#include "cpu/parallel.hpp"
#include "cpu/vectors.hpp"

namespace ragtile::cpu {
namespace {

constexpr int kSide = kBlockK;
static_assert(Vectors::kLength == kSide);

class PatchValues {
 public:
  float (&operator[](int32_t row))[kSide] { return rows_[row].values; }

  void quantize(const Fp8Copies& copies, const Patch& patch) {
    constexpr int kStride = sizeof(Row) / sizeof(float);
    const View values{rows_, RAGTILE_DTYPE_FLOAT32, 1, patch.band.rows, kSide, 0, kStride, 1};
    quantize(values, patch.in_straight(copies.straight), copies.pow2_scales);
    quantize(values.transposed(), patch.in_transposed(copies.transposed), copies.pow2_scales);
  }

 private:
  struct alignas(64) Row {
    float values[kSide];
    float padding[16];  // or a column would lie in few cache sets
  };

  static void quantize(const View& values, const BlockFp8View& out, bool pow2_scales) {
    const QuantizeProblem problem{values, {.data = out.data, .scales = out.scales}, pow2_scales};
    for (int32_t row = 0; row < out.scales.rows; ++row) {
      if (out.is_128x128) {
        ChunkQuantizer<formats::Fp8_128x128, formats::Float32>(problem, {0, row, 0}).run();
      } else {
        ChunkQuantizer<formats::Fp8_1x128, formats::Float32>(problem, {0, row, 0}).run();
      }
    }
  }

  Row rows_[kSide];
};

template <class Task>
void for_each_patch(const Patches& patches, InstructionSet set, Task task) {
  const Chunks chunks{patches.matrices, patches.bands(), patches.across(), kSide};
  parallel_for(set, chunks.count(), 1, [&](int64_t index) {
    const auto [matrix, k_block, column] = chunks[index];
    task(Patch{matrix, patches.band(k_block), column});
  });
}

void read_row(const View& x, Coordinate start, float (&values)[kSide]) {
  visit_float(x.dtype, [&]<class Input>(Input) { read_floats<Input>(x, start, kSide, values); });
}

void read_row(const QuantizedView& x, Coordinate start, float (&values)[kSide]) {
  visit_format(x.format,
               [&]<class Format>(Format) { decode_floats<Format, kSide>(x, start, values); });
  std::fill(values + min(x.columns - start.column, kSide), values + kSide, 0.0F);
  Vectors::round_to_bfloat16(values);
}

template <class Input>
void quantize_rows(const Transpose<Input>& rows, const Fp8Copies& copies, InstructionSet set) {
  for_each_patch(rows.patches, set, [&](const Patch& patch) {
    PatchValues values;
    for (int32_t row = 0; row < patch.band.rows; ++row) {
      read_row(rows.x, {patch.matrix, rows.source_of(patch.band.row + row), patch.column},
               values[row]);
    }
    values.quantize(copies, patch);
  });
}

template <class Input>
uint32_t fingerprint_of(const Refresh& problem, const Refresh::Strip& strip) {
  const View& x = problem.quantize.x;
  uint32_t sum = 0;
  const auto add = [&](Refresh::Piece start, int count) {
    const Input* values = x.at<Input>(strip.matrix, start.row, start.column);
    const auto add_terms = [&](int64_t stride) {
      for (int i = 0; i < count; ++i)
        sum += Refresh::term(bits_of(values[i * stride].value()), start.row, start.column + i);
    };
    x.column_stride == 1 ? add_terms(1) : add_terms(x.column_stride);
  };
  if (problem.reads_all) {
    for (uint32_t row = 0; row < strip.rows; ++row) add({strip.first_row + row, 0}, x.columns);
    return sum;
  }
  for (uint32_t index = 0; index < strip.sampled_pieces(); ++index) {
    const Refresh::Piece piece = strip.sampled_piece(index);
    add(piece, min<int>(x.columns - static_cast<int>(piece.column), Refresh::kPieceLength));
  }
  return sum;
}

void differentiate_row(const ActivationGradient& op, int32_t row, int32_t column,
                       float (&activations)[kSide], float (&gate)[kSide], float (&up)[kSide]) {
  GateAndUp pairs[kSide];
  op.preactivations.load<Vectors>(row, column, pairs);
  float outer[kSide] = {};
  if (op.dy.present()) Vectors::load(op.dy, row, column, outer);
  float dot_product = 0;
  for (int i = 0; i < kSide; ++i) {
    const auto [activation, gradient] = ActivationGradient::terms<Vectors::Math>(
        op.gating, pairs[i], outer[i], op.row_weights[row], dot_product);
    activations[i] = activation;
    gate[i] = gradient.gate;
    up[i] = gradient.up;
    pairs[i] = gradient;
  }
  if (op.dot_products.present()) *op.dot_products.at<float>(0, row, column / kSide) = dot_product;
  if (op.plain_gradient.first.present()) op.plain_gradient.store<Vectors>(row, column, pairs);
  for (auto* const values : {&activations, &gate, &up}) Vectors::round_to_bfloat16(*values);
}

}  // namespace

void run(const BothWaysProblem& problem, InstructionSet set) {
  quantize_rows(PlainTranspose{problem.x, problem.patches}, problem.copies, set);
}

void run(const PlainTranspose& problem, InstructionSet set) {
  quantize_rows(problem, {.transposed = problem.out}, set);
}

void run(const Requantize& problem, InstructionSet set) {
  quantize_rows(problem, {.transposed = problem.out}, set);
}

void run(const Refresh& problem, InstructionSet set) {
  const View& x = problem.quantize.x;
  std::vector<uint32_t> now(problem.strips());
  visit_float(x.dtype, [&]<class Input>(Input) {
    parallel_for(set, problem.strips(), 1, [&](int64_t index) {
      now[index] = fingerprint_of<Input>(problem, problem.strip(static_cast<int32_t>(index)));
    });
  });
  if (std::equal(now.begin(), now.end(), problem.fingerprints)) return;
  if (!problem.only_records) {
    for_each_patch(problem.quantize.patches, set, [&](const Patch& patch) {
      PatchValues values;
      for (int32_t row = 0; row < patch.band.rows; ++row) {
        read_row(x, {patch.matrix, patch.band.row + row, patch.column}, values[row]);
        for (float& value : values[row]) value = problem.rounded(value);
      }
      values.quantize(problem.quantize.copies, patch);
    });
  }
  std::ranges::copy(now, problem.fingerprints);
}

void run(const ActivationGradient& op, InstructionSet set) {
  for_each_patch(op.patches, set, [&](const Patch& patch) {
    PatchValues activations;
    PatchValues gate;
    PatchValues up;
    for (int32_t row = 0; row < patch.band.rows; ++row) {
      differentiate_row(op, patch.band.row + row, patch.column, activations[row], gate[row],
                        up[row]);
    }
    activations.quantize(op.activations, patch);
    gate.quantize(op.gradient, patch);
    if (op.preactivations.up_rows != UpRows::kNone)
      up.quantize(op.gradient, patch.moved_right(op.patches.columns));
  });
}

}  // namespace ragtile::cpu
