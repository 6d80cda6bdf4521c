// Frees room in the pool, for puts and for promotion.
#pragma once

#include "store/index/locked_state.hpp"
#include "store/tier/page_saver.hpp"

namespace kvferry::detail::store {

/// Takes one step toward more free room: evicts the least recently used page, or saves that page
/// first if the tier should have it. Callers retry their allocation after each step. Returns false
/// if all pages left in the pool are held. May unlock.
bool make_room(StateLock& lock, PageSaver& saver);

}  // namespace kvferry::detail::store
