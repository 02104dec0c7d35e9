// Threads process chunks of examples. Python upcasts half-precision rows to float32 first.
#include "common/fused_loss.h"

#include <numeric>
#include <vector>

#include "cpu/loss.h"

namespace dclmdb {
namespace {

template <class T>
void prefetch_example(const LossInput& op, int64_t e) {
  if (e >= op.examples) return;
  for (const Rows& rows : {op.rows.w, op.rows.z_pos, op.rows.u, op.rows.i_pos}) {
    if (rows.data) prefetch_row(rows.get_row<T>(e), op.d);
  }
  for (int64_t k = 0; k < op.negatives; ++k) prefetch_row(op.rows.z_neg.get_row<T>(e, k), op.d);
}

// Calls body(example, rows, terms), where `terms` is a buffer for one example's terms.
template <class T, class Body>
void for_each_example(const LossInput& op, Device& device, const Body& body) {
  const int64_t chunk = ceil_div(1 << 17, (op.d + 8) * (op.negatives + 4));
  device.for_each_chunk(op.examples, chunk, [&](int64_t begin, int64_t end) {
    const LossRows& rows = op.rows;
    std::vector<const T*> z_neg(op.negatives);
    std::vector<Term<T>> terms(op.negatives + 2);
    for (int64_t e = begin; e < end; ++e) {
      for (int64_t k = 0; k < op.negatives; ++k) z_neg[k] = rows.z_neg.get_row<T>(e, k);
      body(e,
           ExampleRows<T>{rows.w.get_row<T>(e), rows.z_pos.get_row<T>(e), rows.u.get_row<T>(e),
                          rows.i_pos.get_row<T>(e), z_neg.data(), op.negatives, op.d},
           terms.data());
    }
  });
}

template <class T>
void write_gradients(const LossRows& out, int64_t e, const ExampleRows<T>& rows,
                     const T* score_gradients, T scale, Term<T>* terms) {
  const int64_t count = rows.write_user_terms(score_gradients, terms) - terms, d = rows.d;
  for (int64_t j = 0; j < count; ++j) terms[j].factor *= scale;
  compute_weighted_sum(out.w.get_row<T>(e), d, terms, count);

  const Term<T> item_terms[2] = {{scale * score_gradients[kScorePositive], rows.w},
                                 {scale * score_gradients[kScoreU], rows.u}};
  compute_weighted_sum(out.z_pos.get_row<T>(e), d, item_terms,
                       score_gradients[kScoreU] != 0 ? 2 : 1);
  for (int64_t k = 0; k < rows.negatives; ++k) {
    scale_row(out.z_neg.get_row<T>(e, k), scale * score_gradients[kScoreNegatives + k], rows.w, d);
  }
  if (rows.u) scale_row(out.u.get_row<T>(e), scale * score_gradients[kScoreU], rows.z_pos, d);
  if (rows.i_pos) scale_row(out.i_pos.get_row<T>(e), scale * score_gradients[kScoreI], rows.w, d);
}

template <class T>
void run_forward(const FusedLoss& op, Device& device) {
  const LossScales<T> scales(op.settings, op.negatives);
  const T* weights = static_cast<const T*>(op.weights);
  T* losses = static_cast<T*>(op.losses);
  for_each_example<T>(op, device, [&](int64_t e, const ExampleRows<T>& rows, Term<T>* terms) {
    prefetch_example<T>(op, e + 2);
    T* score_gradients = static_cast<T*>(op.score_gradients) + op.get_gradient_offset(e);
    losses[e] = rows.compute_loss(scales, weights ? weights[e] : 1, score_gradients);
    if (op.gradients.w.data)
      write_gradients(op.gradients, e, rows, score_gradients, T(op.total_scale), terms);
  });
  if (op.total) {
    *static_cast<T*>(op.total) = op.total_scale * std::accumulate(losses, losses + op.examples, 0.);
  }
}

template <class T>
void run_backward(const FusedLossBackward& op, Device& device) {
  for_each_example<T>(op, device, [&](int64_t e, const ExampleRows<T>& rows, Term<T>* terms) {
    const T scale = static_cast<const T*>(op.loss_gradient)[e * op.loss_gradient_stride] *
                    T(op.loss_gradient_scale);
    write_gradients(op.gradients, e, rows,
                    static_cast<const T*>(op.score_gradients) + op.get_gradient_offset(e), scale,
                    terms);
  });
}

}  // namespace

void run_op(const FusedLoss& op, Device& device) {
  op.dtype == Dtype::kFloat64 ? run_forward<double>(op, device) : run_forward<float>(op, device);
}

void run_op(const FusedLossBackward& op, Device& device) {
  op.dtype == Dtype::kFloat64 ? run_backward<double>(op, device) : run_backward<float>(op, device);
}

}  // namespace dclmdb
