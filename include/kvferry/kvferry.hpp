#pragma once

// IWYU pragma: begin_exports
#include "kvferry/agent.hpp"
#include "kvferry/cache.hpp"
#include "kvferry/copy.hpp"
#include "kvferry/domains.hpp"
#include "kvferry/error.hpp"
#include "kvferry/plan.hpp"
// IWYU pragma: end_exports
#include "kvferry/topk.hpp"
