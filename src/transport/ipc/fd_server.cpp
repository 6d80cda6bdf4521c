#include "transport/ipc/fd_server.hpp"

#include <utility>

#include "runtime/gpu.hpp"
#include "runtime/os/thread.hpp"
#include "transport/frames.hpp"
#include "transport/ipc/process_identity.hpp"

namespace kvferry::detail {
namespace {

constexpr std::string_view kSocketPrefix = "kvferry-";
// The client's timeout is the longer one, so that a client survives waiting behind several others
// that have stopped in mid-request.
constexpr Duration kFdServerTimeout = std::chrono::seconds(1);
constexpr Duration kFdClientTimeout = std::chrono::seconds(5);

struct SegmentFdRequest {
  std::uint64_t cache = 0;
  std::uint64_t segment = 0;
};

auto fields(MaybeConst<SegmentFdRequest> auto& x) { return std::tie(x.cache, x.segment); }

}  // namespace

FdServer::FdServer(OpenSegment open_segment)
    : open_segment_(std::move(open_segment)),
      name_{concat(kSocketPrefix, std::hex, random_token())},
      listener_(name_),
      thread_(start_thread("kvferry-fds", [this] { serve(); })) {}

FdServer::~FdServer() {
  stopping_ = true;
  listener_.shut_down();
}

void FdServer::serve() {
  const gpu::RelaxedCaptureScope for_whole_thread;
  while (!stopping_) {
    try {
      answer(UnixSocket(listener_.accept()));
    } catch (const std::exception&) {
      // The client sees its connection close. Back off, because the cause may last: a lack of
      // descriptors, for example.
      if (!stopping_) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
}

void FdServer::answer(UnixSocket socket) const {
  const auto request = from_wire<SegmentFdRequest>(socket.receive(Clock::now() + kFdServerTimeout));
  UniqueFd file;
  std::string refusal;
  try {
    file = open_segment_(request.cache, request.segment);
  } catch (const Error& error) {
    refusal = error.what();
  }
  socket.send(refusal, Clock::now() + kFdServerTimeout, file.get());
}

UniqueFd fetch_segment_fd(const std::string& fd_server, std::uint64_t cache,
                          std::uint64_t segment) {
  require(fd_server.starts_with(kSocketPrefix), "its export names no socket of kvferry's");
  const Time deadline = Clock::now() + kFdClientTimeout;
  UniqueFd file;
  std::string refusal;
  try {
    UnixSocket socket = UnixSocket::connect(AbstractName{fd_server}, deadline);
    socket.send(to_wire(SegmentFdRequest{.cache = cache, .segment = segment}), deadline);
    refusal = socket.receive(deadline, &file);
  } catch (const Error& error) {
    fail(ErrorCode::system,
         "the source passes no descriptors, as when it is another user's or in another network "
         "namespace (",
         error.what(), ")");
  }
  if (!refusal.empty()) fail(ErrorCode::system, refusal);
  if (!file.valid()) fail(ErrorCode::system, "this process can open no more files");
  return file;
}

}  // namespace kvferry::detail
