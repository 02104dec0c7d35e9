// The two phases of common/pairwise_steps.h, with each thread taking shards of whole rows.
#include "common/pairwise_steps.h"

#include "cpu/grouping.h"
#include "cpu/loss.h"
#include "cpu/phases.h"
#include "cpu/row_update.h"

namespace dclmdb {
namespace {

// Thread-local buffers, reused across steps.
struct Workspace {
  std::vector<float> gradient;
  std::vector<const float*> z_neg;
  std::vector<Term<float>> terms, hinge_terms;

  static Workspace& reserve(const PairwiseSteps& op, size_t terms) {
    thread_local Workspace workspace;
    workspace.gradient.resize(op.d);
    workspace.z_neg.resize(op.negatives);
    if (workspace.terms.size() < terms) {
      workspace.terms.resize(terms);
      workspace.hinge_terms.resize(terms);
    }
    return workspace;
  }
};

class Step {
 public:
  Step(const PairwiseSteps& op, const StepBuffers& buffers, int64_t step)
      : op_(op),
        buffers_(buffers),
        scales_(op.settings, op.negatives),
        rates_(op.get_rates(step)),
        first_(step * op.batch_size),
        d_(op.d),
        slot_bits_(count_index_bits(op.get_slot_count())),
        size_(op.get_batch_size(step)) {}

  void group_users(Occurrence* out) const {
    group_by_row(out, size_, op_.w.rows, [&](Occurrence* to) {
      for (uint32_t e = 0; e < size_; ++e) to[e] = {uint32_t(op_.users[first_ + e]), e};
    });
  }

  void group_items(Occurrence* out) const {
    group_by_row(out, size_ * op_.get_slot_count(), op_.z.rows, [&](Occurrence* to) {
      for (uint32_t e = 0; e < size_; ++e) {
        for (int slot = 0; slot < op_.get_slot_count(); ++slot) {
          *to++ = {uint32_t(op_.get_item(first_ + e, slot)), e << slot_bits_ | slot};
        }
      }
    });
  }

  void update_users(std::span<const Occurrence> shard) const {
    const Occurrence *occurrence = shard.data(), *const end = occurrence + shard.size();
    Workspace& workspace = Workspace::reserve(op_, (end - occurrence) * (op_.negatives + 2));
    while (occurrence < end) {
      const int64_t user = occurrence->row;
      const Occurrence* const start = occurrence;
      Term<float>*terms = workspace.terms.data(), *hinge_terms = workspace.hinge_terms.data();
      for (; occurrence < end && occurrence->row == user; ++occurrence) {
        if (occurrence + 4 < end) prefetch_indices(occurrence[4]);
        if (occurrence + 2 < end) prefetch_user(occurrence[2].row);
        if (occurrence + 1 < end) prefetch_example(occurrence[1].position);
        const int64_t example = first_ + occurrence->position, positive = op_.positives[example];
        for (int k = 0; k < op_.negatives; ++k) {
          workspace.z_neg[k] = get_row(op_.z, op_.get_item(example, 1 + k));
        }
        const ExampleRows<float> rows{get_row(op_.w, user),
                                      get_row(op_.z, positive),
                                      get_row(op_.u, user),
                                      get_row(op_.i, positive),
                                      workspace.z_neg.data(),
                                      op_.negatives,
                                      d_};
        float* score_gradients = buffers_.get_score_gradients(occurrence->position);
        const float loss =
            rows.compute_loss(scales_, op_.weights ? op_.weights[example] : 1, score_gradients);
        op_.record_metrics(example, loss, score_gradients[kScoreU], score_gradients[kScoreI]);
        terms = rows.write_user_terms(score_gradients, terms);
        scale_row(buffers_.old_w + occurrence->position * d_, 1.0f, rows.w, d_);
        if (score_gradients[kScoreU] != 0) {
          *hinge_terms++ = {score_gradients[kScoreU], rows.z_pos};
          scale_row(buffers_.old_u + occurrence->position * d_, 1.0f, rows.u, d_);
        }
      }
      apply_gradients(workspace, op_.w, op_.u, user, occurrence - start, terms, hinge_terms);
    }
  }

  void update_items(std::span<const Occurrence> shard) const {
    const Occurrence *occurrence = shard.data(), *const end = occurrence + shard.size();
    Workspace& workspace = Workspace::reserve(op_, 2 * (end - occurrence));
    while (occurrence < end) {
      const int64_t item = occurrence->row;
      const Occurrence* const start = occurrence;
      Term<float>*terms = workspace.terms.data(), *hinge_terms = workspace.hinge_terms.data();
      for (; occurrence < end && occurrence->row == item; ++occurrence) {
        if (occurrence + kPrefetchDistance < end)
          prefetch_occurrence(occurrence[kPrefetchDistance], occurrence[kPrefetchDistance - 1].row);
        const int64_t position = occurrence->position >> slot_bits_,
                      slot = occurrence->position - (position << slot_bits_);
        const float *score_gradients = buffers_.get_score_gradients(position),
                    *w = buffers_.old_w + position * d_;
        *terms++ = {score_gradients[kScorePositive + slot], w};
        if ((slot == 0) & (score_gradients[kScoreU] != 0)) {
          *terms++ = {score_gradients[kScoreU], buffers_.old_u + position * d_};
        }
        if ((slot == 0) & (score_gradients[kScoreI] != 0))
          *hinge_terms++ = {score_gradients[kScoreI], w};
      }
      apply_gradients(workspace, op_.z, op_.i, item, occurrence - start, terms, hinge_terms);
    }
  }

 private:
  const float* get_row(const Table& table, int64_t row) const {
    return table.values ? table.values + row * d_ : nullptr;
  }

  static constexpr int kPrefetchDistance = 4;

  void prefetch_occurrence(Occurrence next, uint32_t previous_row) const {
    prefetch(buffers_.get_score_gradients(next.position >> slot_bits_));
    prefetch_row(buffers_.old_w + (next.position >> slot_bits_) * d_, d_);
    if (next.row != previous_row) prefetch_for_update(op_.z, next.row, d_);
  }

  void prefetch_indices(Occurrence next) const {
    prefetch(op_.positives + first_ + next.position);
    prefetch(op_.negative_items + (first_ + next.position) * op_.negatives);
  }

  void prefetch_user(int64_t user) const {
    prefetch_for_update(op_.w, user, d_);
    if (op_.u.values) prefetch_row(get_row(op_.u, user), d_);
  }

  void prefetch_example(int64_t position) const {
    const int64_t example = first_ + position;
    prefetch<kWrite>(op_.metrics + example * kMetricCount);
    prefetch<kWrite>(buffers_.get_score_gradients(position));
    prefetch_row<kWrite>(buffers_.old_w + position * d_, d_);
    for (int slot = 0; slot < op_.get_slot_count(); ++slot) {
      prefetch_row(get_row(op_.z, op_.get_item(example, slot)), d_);
    }
    if (op_.i.values) prefetch_row(get_row(op_.i, op_.positives[example]), d_);
  }

  // A base row (U or I) counts one occurrence per active hinge, and is not updated if it has none.
  void apply_gradients(Workspace& workspace, const Table& debiased, const Table& base, int64_t row,
                       int occurrences, const Term<float>* terms_end,
                       const Term<float>* hinges_end) const {
    float* gradient = workspace.gradient.data();
    compute_weighted_sum(gradient, d_, workspace.terms.data(), terms_end - workspace.terms.data());
    apply_row_gradient(debiased, row, gradient, occurrences, d_, rates_);
    if (const int hinges = hinges_end - workspace.hinge_terms.data()) {
      compute_weighted_sum(gradient, d_, workspace.hinge_terms.data(), hinges);
      apply_row_gradient(base, row, gradient, hinges, d_, rates_);
    }
  }

  const PairwiseSteps op_;
  const StepBuffers buffers_;
  const LossScales<float> scales_;
  const Rates rates_;
  const int64_t first_, d_;
  const int slot_bits_;
  const uint32_t size_;
};

}  // namespace

void run_op(const PairwiseSteps& op, Device& device) {
  const StepBuffers buffers(op, device);
  Occurrence* by_user = device.allocate_scratch<Occurrence>(op.examples);
  Occurrence* by_item = device.allocate_scratch<Occurrence>(op.examples * op.get_slot_count());
  device.for_each_chunk(op.get_step_count(), ceil_div(2048, op.batch_size),
                        [&](int64_t step, int64_t end) {
                          for (; step < end; ++step) {
                            const Step batch(op, buffers, step);
                            batch.group_users(by_user + step * op.batch_size);
                            batch.group_items(by_item + step * op.batch_size * op.get_slot_count());
                          }
                        });

  const int64_t max_batch_size = op.get_batch_size(0);
  const int64_t shard_count =
      ceil_div(max_batch_size, std::clamp<int64_t>(max_batch_size / 32, 32, 256));
  for_each_phase(device, 2 * op.get_step_count(), shard_count, [&](int64_t phase, int64_t shard) {
    const int64_t step = phase / 2, first = step * op.batch_size, size = op.get_batch_size(step);
    const Step batch(op, buffers, step);
    if (phase % 2 == 0)
      return batch.update_users(get_shard(by_user + first, size, shard, shard_count));
    batch.update_items(get_shard(by_item + first * op.get_slot_count(), size * op.get_slot_count(),
                                 shard, shard_count));
  });
}

}  // namespace dclmdb
