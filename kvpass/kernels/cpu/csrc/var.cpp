#include "var.h"

#include "require.h"

namespace kvpass {

Var packed_var(const Var& bytes, Packing packing, Index first_row, Index rows) {
  require(bytes.data && bytes.dtype == DType::u8 && (bytes.rows == 1 || bytes.stride == bytes.columns),
          "a packed matrix must be contiguous bytes");
  require(reinterpret_cast<std::uintptr_t>(bytes.data) % 4 == 0, "a packed matrix must be aligned");
  require(first_row >= 0 && first_row <= kMaxSize && rows > 0 && rows <= kMaxSize - first_row,
          "a packed matrix has no such rows");
  const Index panels = (first_row + rows + kPanel - 1) / kPanel;
  require(packing.panels_at + panels * packing.panel_bytes <= bytes.rows * bytes.columns,
          "a packed matrix has too few bytes for its shape");
  packing.first_row = first_row;
  return {bytes.data, DType::packed, rows, packing.columns, 0, packing};
}

}  // namespace kvpass
