// Walks along a few weight rows a k block at a time, and hides the layout of their parts.
#pragma once

#include <utility>

#include "cpu/gemm/records.hpp"
#include "formats/folded_mxfp4.hpp"

namespace ragtile::cpu {

template <class Format>
concept HasFloatScales = std::same_as<typename Format::Scale, formats::Float32>;

template <class Format>
concept HasByteScales = sizeof(typename Format::Scale) == 1;

template <class Format>
concept HasKeys = HasByteScales<Format> || formats::HasZeroPoints<Format>;

// Whether its values need a multiplication that BF16 could not hold.
template <class Format>
concept HasFactors = formats::HasZeroPoints<Format> || std::same_as<Format, formats::Mxfp8>;

// A block's key is its one-byte scale, or its zero point. A weight is its element times that scale,
// or less that zero point and times a factor. It then has few enough bits for exact products, so
// what would add more is left in `scales`, for after the sum.
template <class Rows, class WeightFormat, int kRows>
class Strip {  // NOLINT(clang-analyzer-optin.performance.Padding): its arrays start cache lines
 public:
  using Format = WeightFormat;
  static constexpr bool kIsFolded =
      !std::same_as<Rows, formats::BFloat16> && std::same_as<Format, formats::Mxfp4>;
  // Whether all its values are rounded to E4M3. MXFP4's seldom need that.
  static constexpr bool kIsRounded = formats::IsPerToken<Rows> && !kIsFolded;
  static constexpr bool kHasNibbles = formats::elements_in<Format>(1) == 2;
  static constexpr int kBytes = formats::bytes_of<Format>(kBlockK);
  static constexpr int kBlocks = [] {
    if constexpr (HasKeys<Format>) return kBlockK / Format::kBlockColumns;
    return 1;
  }();
  using Reader = RecordReader<kBlocks, kRows>;
  using Keys = uint8_t[Reader::kWords][kRows][kRecordsInWord];

  // `start` counts k blocks. The first `advance` goes there.
  Strip(const QuantizedView& weights, Coordinate start)
      : weights_(weights),
        matrix_(start.matrix),
        first_row_(start.row),
        rows_(std::min(weights.data.rows - start.row, kRows)),
        swaps_nibbles_(kHasNibbles && weights.high_first),
        columns_left_(weights.columns - start.column * kBlockK),
        next_codes_(
            weights.data.at<uint8_t>(start.matrix, start.row, int64_t{start.column} * kBytes)) {
    std::fill_n(scales, kRows, 1.0F);
    if constexpr (Format::kHasGlobalScale) {
      const View& view = weights.global_scale;
      read_scales(view.at<float>(0, first_row_, matrix_), view.row_stride);
      for (float& scale : scales) scale *= kIsRounded ? formats::Fp8PerToken::kNvfp4ShrunkBy : 1;
    }
    if constexpr (HasKeys<Format>) {
      start.column *= kBlocks;
      scale_reader_ = {weights.scales, HasByteScales<Format> && weights.swizzled, start, rows_};
      if (start.column == 0 && !weights.swizzled)
        scale_reader_.prefetch_next_rows(weights.scales.columns * size_of(weights.scales.dtype));
      if (formats::HasZeroPoints<Format> && weights.zero_points.present())
        zero_reader_ = {weights.zero_points, false, start, rows_};
      read_ahead();
    }
  }

  void advance() {
    find_codes();
    if constexpr (HasFloatScales<Format>) read_float_scales();
    if constexpr (HasKeys<Format>) std::memcpy(keys, next_keys_, sizeof keys);
    if constexpr (formats::HasZeroPoints<Format>) convert_factors();
    if constexpr (formats::HasZeroPoints<Format> && kIsRounded) fold_factors();
    if constexpr (Format::kHasGlobalScale && kIsRounded) spoil_negative_scales();
    if constexpr (kIsFolded) fold();
    columns_left_ -= kBlockK;
    if constexpr (HasKeys<Format>) read_ahead();
  }

  // Returns a function that gives the key of a row, in each half of this piece.
  [[nodiscard]] auto keys_in(size_t piece) const {
    const size_t block = piece * kBlocks / kPieces;
    const size_t word = kBlocks > kRecordsInWord ? block / kRecordsInWord : 0;
    const uint8_t* const first = &keys[word][0][block % kRecordsInWord];
    return [first](int row, int half) -> size_t {
      return first[row * kRecordsInWord + half * kBlocks / kPieces / 2];
    };
  }

  // Whether this k block's values must be rounded to E4M3.
  [[nodiscard]] bool loses_bits() const { return kIsRounded || (kIsFolded && loses_bits_); }

  [[nodiscard]] int rows() const { return rows_; }

  // Past the matrix's last row, and to the end of its last piece, the codes are zeros.
  const uint8_t* codes = nullptr;
  int64_t stride = 0;
  int pieces = 0;
  alignas(kCacheLine) Keys keys;
  alignas(kCacheLine) float factors[kBlocks][kRows];
  alignas(kCacheLine) float scales[kRows];

 private:
  [[nodiscard]] int k_block() const { return (weights_.columns - columns_left_) / kBlockK; }

  void find_codes() {
    const unsigned columns = std::min(columns_left_, kBlockK);
    pieces = ceil_div(columns, kPiece);
    codes = std::exchange(next_codes_, next_codes_ + kBytes);
    stride = weights_.data.row_stride;
    if (rows_ < kRows || columns % kPiece != 0 || swaps_nibbles_) [[unlikely]]
      copy_codes(formats::bytes_of<Format>(columns));
  }

  void copy_codes(int bytes) {
    if (rows_ < kRows || bytes < kBytes) std::memset(copied_codes_, 0, sizeof copied_codes_);
    const bool swaps = kHasNibbles && swaps_nibbles_;
    for (int row = 0; row < rows_; ++row) {
      const uint8_t* const from = codes + row * stride;
      uint8_t* const to = copied_codes_[row];
#pragma omp simd
      for (int i = 0; i < bytes; ++i) to[i] = swaps ? from[i] << 4 | from[i] >> 4 : from[i];
    }
    codes = copied_codes_[0];
    stride = kBytes;
  }

  void read_float_scales() {
    const View& view = weights_.scales;
    read_scales(view.at<float>(matrix_, first_row_ / Format::kBlockRows, k_block()),
                Format::kBlockRows == 1 ? view.row_stride : 0);
  }

  void read_scales(const float* first, int64_t row_stride) {
    if (row_stride == 0) return void(std::fill_n(scales, kRows, *first));
    for (int row = 0; row < rows_; ++row) scales[row] = first[row * row_stride];
  }

  // A vector load stalls on narrow stores that are still in flight, so these come a k block early.
  void read_ahead() {
    if (columns_left_ <= 0) return;
    const int blocks = ceil_div<unsigned>(columns_left_, Format::kBlockColumns);
    if constexpr (formats::HasZeroPoints<Format>) {
      size_of(weights_.scales.dtype) == sizeof(float)
          ? scale_reader_.template read<uint32_t, kBlocks>(blocks, next_factors_)
          : scale_reader_.template read<uint16_t, kBlocks>(blocks, next_factors_);
      if (weights_.zero_points.present()) {
        zero_reader_.template read<uint8_t, kRecordsInWord>(blocks, next_keys_);
      } else {
        std::memset(next_keys_, Format::Element::kSymmetricZero, sizeof next_keys_);
      }
    } else {
      scale_reader_.template read<uint8_t, kRecordsInWord>(blocks, next_keys_);
    }
  }

  void convert_factors() {
    visit_float(weights_.scales.dtype, [&]<class Number>(Number) {
      Number numbers[kRows][kBlocks];
      std::memcpy(numbers, next_factors_, sizeof numbers);
#pragma omp simd
      for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
        for (int block = 0; block < kBlocks; ++block)
          factors[block][row] = numbers[row][block].value();
      }
    });
  }

  // As `Fp8PerToken::nvfp4_factor` does.
  void spoil_negative_scales() {
    constexpr uint8_t kMinusZero = 0x80;
    auto* const codes = reinterpret_cast<uint8_t*>(keys);
#pragma omp simd
    for (int i = 0; i < kBlocks * kRows; ++i)
      codes[i] = codes[i] > kMinusZero ? formats::E4M3::kNan : codes[i];
  }

  void fold_factors() {
#pragma omp simd
    for (int row = 0; row < kRows; ++row) {
      uint32_t greatest = 0;
      for (auto& block : factors) {
        block[row] = formats::BFloat16::from(block[row]).value();
        greatest = max(greatest, magnitude_bits(block[row]));
      }
      scales[row] = formats::Fp8PerToken::int4_scale(float_of(greatest));
      for (auto& block : factors) block[row] /= scales[row];
    }
  }

  void fold() {
    const int blocks = pieces;
    uint32_t exponents[kRows];
    std::memcpy(exponents, keys, sizeof exponents);
    uint32_t folded[kRows];
    int inexact = 0;
#pragma omp simd reduction(| : inexact)
    for (int row = 0; row < kRows; ++row)
      inexact |= !fold(exponents[row], blocks, folded[row], scales[row]);
    loses_bits_ = inexact != 0;
    for (int row = 0; loses_bits_ && row < rows_; ++row) {
      if (fold(exponents[row], blocks, folded[row], scales[row])) continue;
      fold(formats::FoldedMxfp4::without_zero_blocks(exponents[row], weights_, matrix_,
                                                     first_row_ + row, k_block()),
           blocks, folded[row], scales[row]);
    }
    std::memcpy(keys, folded, sizeof folded);
  }

  // Splits a row's exponents into their keys and one scale. Returns whether the values stay exact.
  static bool fold(uint32_t exponents, int blocks, uint32_t& folded, float& scale) {
    using formats::FoldedMxfp4;
    const auto exponent = [&](int block) -> int { return exponents >> 8 * block & 0xFF; };
    const int greatest = max(max(exponent(0), exponent(1)), max(exponent(2), exponent(3)));
    const formats::E8M0 top = FoldedMxfp4::top<Rows>({static_cast<uint8_t>(greatest)});
    scale = FoldedMxfp4::scale(top);
    folded = 0;
    int farthest = 0;
#pragma GCC unroll 4
    for (int block = 0; block < FoldedMxfp4::kBlocks; ++block) {
      const int below = block < blocks ? top.code - exponent(block) : 0;
      folded |= bits_of(FoldedMxfp4::code_factor(below)) >> kFloatMantissaBits << 8 * block;
      farthest = max(farthest, below);
    }
    return farthest <= FoldedMxfp4::kMostExact;
  }

  const QuantizedView& weights_;
  int32_t matrix_;
  int32_t first_row_;
  int rows_;
  bool swaps_nibbles_;
  bool loses_bits_ = false;
  int32_t columns_left_;
  const uint8_t* next_codes_;
  Reader scale_reader_;
  Reader zero_reader_;
  alignas(kCacheLine) Keys next_keys_;
  alignas(kCacheLine) std::byte next_factors_[sizeof factors];  // as they are stored
  alignas(kCacheLine) uint8_t copied_codes_[kRows][kBytes];
};

}  // namespace ragtile::cpu
