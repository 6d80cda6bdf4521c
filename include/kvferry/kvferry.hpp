// The whole C++ interface.
#pragma once

// IWYU pragma: begin_exports
#include "kvferry/agent.hpp"
#include "kvferry/cache.hpp"
#include "kvferry/completions.hpp"
#include "kvferry/copy.hpp"
#include "kvferry/domains.hpp"
#include "kvferry/error.hpp"
#include "kvferry/hot_cache.hpp"
#include "kvferry/plan.hpp"
#include "kvferry/segments.hpp"
#include "kvferry/store.hpp"
#include "kvferry/topk.hpp"
// IWYU pragma: end_exports
