#pragma once

#include "topk/cpu/loops.hpp"
#include "topk/problem.hpp"

namespace kvferry::detail::topk {

/// Selects all rows, on the shared thread pool if the problem is large enough. The result is always
/// the deterministic one.
void select_on_cpu(const Problem& problem, InnerLoops loops);

}  // namespace kvferry::detail::topk
