#pragma once

#include "common/row_update.h"

namespace dclmdb {

// An occurrence's gradient, as a multiple of one row of `RowUpdate::gradients`.
struct alignas(8) Term {
  float factor;
  uint32_t source;
};

// If `terms` is null, this equals run_op(op, device). Otherwise the terms are gradients with
// respect to the normalised rows.
void update_rows(const RowUpdate& op, const Term* terms, Device& device);

}  // namespace dclmdb
