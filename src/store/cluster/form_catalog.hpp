// The catalog: the forms in which hosts have shared a model's parts.
//
// A part is one rank's heads and layers, which a reader with another layout cannot guess. But a
// fleet has few layouts. So writers list each form once for the whole model, and a reader asks for
// each page in every form that is of use to it.
//
// The list is kept in numbered objects, up to the first that is missing. A host adds to it by
// writing that one. The first writer wins, and the others try the next, so no host needs a lock.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "store/cluster/cluster_tier.hpp"
#include "store/index/locked_state.hpp"
#include "store/tier/part_form.hpp"

namespace kvferry::detail::store {

/// This host's copy of one model's catalog. The store's lock guards it.
class FormCatalog {
 public:
  /// `tier` must outlive the catalog.
  FormCatalog(ClusterTier& tier, const std::string& model, std::int64_t page_tokens);

  /// That of the model's objects. It never changes, and so needs no lock.
  [[nodiscard]] const std::string& prefix() const { return prefix_; }
  /// By digest, all forms that this host has shared or has ever found listed.
  [[nodiscard]] const std::map<std::string, PartForm>& forms(const StateLock&) const {
    return forms_;
  }
  /// If an object of this name exists, the copy is out of date.
  [[nodiscard]] std::string next_entry(const StateLock&) const;
  /// Whether the copy is so old that entries may have been lost and written anew.
  [[nodiscard]] bool is_stale(const StateLock&) const;
  /// Whether a read hangs or has just failed, as when a host with an entry is lost. The known forms
  /// are still of use meanwhile.
  [[nodiscard]] bool is_unreadable(const StateLock&) const;
  void mark_stale(const StateLock&) { read_at_ = {}; }

  /// Returns the form's digest. The next `publish` lists the form.
  std::string add(const StateLock& lock, const PartForm& form);
  /// Reads the list again, and returns whether that has succeeded. May unlock.
  bool read(StateLock& lock);
  /// Lists all known forms that the list lacks, and returns whether that has succeeded. May unlock.
  bool publish(StateLock& lock);

  /// The cluster may still have pages from before these purges.
  std::uint64_t purges_asked = 0;
  std::uint64_t purges_done = 0;

 private:
  bool read_entries(StateLock& lock);
  /// As many of the forms that the list lacks as fit in one entry.
  [[nodiscard]] std::vector<std::string> unlisted_forms() const;
  /// Returns false if the entry is not valid.
  bool add_entry(StateLock& lock, std::span<const std::byte> data);

  ClusterTier* tier_;
  std::string prefix_;
  std::map<std::string, PartForm> forms_;
  std::set<std::string> listed_;  ///< Digests.
  std::size_t entries_ = 0;
  std::set<std::size_t> damaged_entries_;
  Time read_at_{};
  Time failed_at_{};
  std::multiset<Time> open_reads_;  ///< When each began.
};

/// A catalog for each model that this host has asked the cluster about.
class FormCatalogs {
 public:
  explicit FormCatalogs(ClusterTier& tier) : tier_(&tier) {}

  /// The result stays valid for the life of the store.
  FormCatalog& of(StateLock& lock, const InternedModel* model) {
    const std::int64_t page_tokens = lock.index().interner.page_tokens();
    return catalogs_.try_emplace(model, *tier_, model->name, page_tokens).first->second;
  }
  std::map<const InternedModel*, FormCatalog>& all(const StateLock&) { return catalogs_; }

 private:
  ClusterTier* tier_;
  std::map<const InternedModel*, FormCatalog> catalogs_;
};

}  // namespace kvferry::detail::store
