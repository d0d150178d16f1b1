#pragma once

#include "core/view.hpp"

namespace ragtile {

// Whether the address ranges from each view's first byte to its last intersect.
bool extents_overlap(const View& first, const View& second);

// Whether some byte belongs to both views. Views that interleave, such as codes and scales packed
// into one row, share none.
bool share_bytes(const View& first, const View& second);

// Whether some byte of the view lies in the `bytes` bytes from `start`.
bool touches(const View& view, const void* start, size_t bytes);

}  // namespace ragtile
