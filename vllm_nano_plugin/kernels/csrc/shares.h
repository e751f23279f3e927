// Divides a product evenly between any number of threads. No share changes a bit of the result.
#pragma once

#include <numeric>

#include "nano.h"

namespace nano {

constexpr int64_t kMemoryBoundTokens = 6;   // up to here a panel costs its bytes, beyond it its rows
constexpr int64_t kShareTokens = 16;        // fewer do not repay loading a panel
constexpr int64_t kEnoughPanels = 8;        // with this many each, threads differ by an eighth at most

// The panels' parts, a panel after another, are dealt out in runs. A part is a strip or some of the tokens.
class Shares {
 public:
  Shares(const Matrix& matrix, int64_t tokens, int64_t threads) : matrix_(matrix), tokens_(tokens) {
    by_tokens_ = tokens >= kPanelStrips * kShareTokens;
    const int64_t parts_for_equal_shares = threads / std::gcd(matrix.panels, threads);
    const int64_t strip_parts = matrix.panels >= kEnoughPanels * threads ? 1 : kPanelStrips;
    parts_ = by_tokens_ ? std::min(parts_for_equal_shares, tokens / kShareTokens) : strip_parts;
    count_ = std::min(threads, matrix.panels * parts_);
  }

  int64_t count() const { return count_; }

  // Calls multiply(tokens, strips) up to three times.
  template <class Multiply>
  void run(int64_t share, Multiply multiply) const {
    const int64_t begin = first_part(share), end = first_part(share + 1);
    if (!by_tokens_) return multiply(Range{0, tokens_}, Range{begin * kPanelStrips / parts_, end * kPanelStrips / parts_});
    for (int64_t part = begin; part < end;) {
      const int64_t panel = part / parts_, first = part % parts_, last = std::min(parts_, first + end - part);
      const int64_t panels = last - first == parts_ ? (end - part) / parts_ : 1;
      multiply(Range{tokens_ * first / parts_, tokens_ * last / parts_},
               Range{panel * kPanelStrips, (panel + panels) * kPanelStrips});
      part += panels * (last - first);
    }
  }

 private:
  int64_t first_part(int64_t share) const {
    const bool by_bytes = matrix_.reordered && tokens_ <= kMemoryBoundTokens;
    if (!by_bytes || share == count_) return matrix_.panels * parts_ * share / count_;
    const int64_t *first = matrix_.offsets(), *last = first + matrix_.panels;
    const int64_t place = *first + (*last - *first) * share / count_;
    const int64_t* panel = std::upper_bound(first, last, place) - 1;
    return (panel - first) * parts_ + (place - *panel) * parts_ / (panel[1] - *panel);
  }

  const Matrix& matrix_;
  int64_t tokens_, parts_, count_;
  bool by_tokens_;
};

}  // namespace nano
