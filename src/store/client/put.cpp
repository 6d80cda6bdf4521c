#include <utility>

#include "store/client/operation.hpp"
#include "store/schema/checks.hpp"

namespace kvferry::detail::store {
namespace {

/// It claims its cells only once it can write them, so that it keeps no other rank waiting.
class Put final : public Move {
 public:
  Put(Mover& mover, SpanPtr span, Stream stream, Selection selection, PageKeys keys)
      : Move(mover, std::move(span), stream, nullptr),
        selection_(std::move(selection)),
        keys_(std::move(keys)) {}

  ~Put() override {
    if (mover_->next_put == this) mover_->next_put = nullptr;
    if (claimed_) std::erase(mover_->putting, own_);
  }
  Put(const Put&) = delete;
  Put& operator=(const Put&) = delete;
  Put(Put&&) = delete;
  Put& operator=(Put&&) = delete;

 private:
  // Puts end in order, since one may have left its cells to the one before.
  bool proceed() override {
    if (!claimed_ && (!pass_gate() || !take_turn())) return false;
    if (!claimed_) begin();
    return mover_->putting.front() == own_ && (!launched_ || launched_->has_landed());
  }

  /// One put is prepared while another copies, unless what that holds could crowd it out.
  bool take_turn() {
    if (mover_->next_put == nullptr) mover_->next_put = this;
    if (mover_->next_put != this) return false;
    const auto& putting = mover_->putting;
    return putting.empty() || (putting.size() == 1 && putting.front().second + span_->bytes <=
                                                          mover_->directory->pool().bytes() / 2);
  }

  void begin() {
    mover_->putting.push_back(own_);
    mover_->next_put = nullptr;
    claimed_ = true;
    const Grant grant = mover_->directory->begin_put(selection_, keys_);
    accept(grant);
    if (grant.extents.empty()) return;
    if (device().is_gpu()) {
      launch();
    } else {
      run_on_cpu();
    }
  }

  Selection selection_;
  PageKeys keys_;
  std::pair<const Job*, std::uint64_t> own_{this, span_->bytes};
  bool claimed_ = false;
};

}  // namespace

Handle start_put(Mover& mover, Lane& lane, const SpanPtr& span, const PageKeys& keys,
                 Stream stream) {
  const Directory& directory = *mover.directory;
  Selection selection = selection_of(*span);
  if (selection.spec.planes.empty()) return Move::nothing_to_do();
  require_puttable(selection, keys, directory.page_tokens(), directory.pool().bytes());
  auto put = std::make_unique<Put>(mover, span, stream, std::move(selection), keys);
  Handle handle = put->handle();
  lane.post(std::move(put));
  return handle;
}

}  // namespace kvferry::detail::store
