// A record's label says which part of which page the record holds. After a restart, the index is
// rebuilt from the labels alone.
#pragma once

#include <string>

#include "store/index/page_index.hpp"
#include "store/tier/tier.hpp"

namespace kvferry::detail::store {

std::string label_of(const Page& page, const Part& part);

/// Adds the record's part to the index, as the last part of its page. Returns that page, or null
/// if the label is not valid.
Page* index_record(PageIndex& index, const Tier::Record& record);

}  // namespace kvferry::detail::store
